"""The product as a new user gets it: installed without extras, away from the checkout."""

import json
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

POLICY = 'def act(episode):\n    return {"add": len(episode.steps)}\n'
ENV = """
class app:
    def reset(self):
        return {}

    def step(self, action: dict):
        return {}, action["add"], action["add"] == 2
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_base_install_is_light_and_runs(source, tmp_path, openenv_url):
    pip = [sys.executable, "-m", "pip"]
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", ROOT, cwd=tmp_path)
        [requirement] = tmp_path.glob("*.whl")
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    run(*pip, "--python", venv / "bin/python", "install", requirement, cwd=tmp_path)
    assert not list(venv.glob("lib/*/site-packages/openenv"))
    assert len(list(venv.glob("lib/*/site-packages/rollout*/py.typed"))) == 4
    assert sum(path.lstat().st_size for path in venv.rglob("*")) < 60e6

    rollout = venv / "bin/rollout"
    assert "mean reward" in run(rollout, "run", cwd=tmp_path).lower()
    (tmp_path / "my_module.py").write_text(POLICY)
    options = ["--policy", "my_module:act", "--episodes", "1000", "--concurrency", "64"]
    run(rollout, "run", openenv_url, *options, "--out", "out", cwd=tmp_path)
    rows = list(map(json.loads, (tmp_path / "out/episodes.jsonl").read_text().splitlines()))
    assert sorted(row["task"]["seed"] for row in rows) == list(range(1000))
    assert {row["steps"][-1]["observation"]["total"] for row in rows} == {45}
    assert json.loads(run(rollout, "report", "out", "--json", cwd=tmp_path))

    (tmp_path / "my_env").mkdir()
    (tmp_path / "my_env/app.py").write_text(ENV)
    hosted = json.loads(run(rollout, "run", "./my_env", *options, "--json", cwd=tmp_path))
    assert (hosted["outcomes"], hosted["mean_reward"]) == ({"done": 1000}, 3)
