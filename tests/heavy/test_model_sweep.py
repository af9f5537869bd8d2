"""Two envs by two policies, with a real model server and a real openenv server."""

import json

import pytest

from tests.support import history
from tests.support.model_server import MODEL, model_server
from tests.support.runs import rollout, rows

POLICY = """
def act(episode):
    seen = episode.observation
    return {"add": 1} if "chain" in seen else {"guess": (seen["low"] + seen["high"]) // 2}
"""

SWEEP = """
episodes = 2
max_steps = 7

[envs.guess]
url = "builtin:guess"

[envs.history]
url = "{env}"
reset.length = 2

[policies.scripted]
policy = "scripted:act"

[policies.smol]
model = "{model}"
base_url = "{base_url}"
temperature = 0
max_tokens = 16
concurrency = 1
"""


@pytest.mark.timeout(900)  # it may have to download the model
def test_a_real_model_and_a_script_on_two_envs(openenv_url, tmp_path):
    (tmp_path / "scripted.py").write_text(POLICY)
    with model_server() as base_url:
        text = SWEEP.format(env=openenv_url, model=MODEL, base_url=base_url)
        (tmp_path / "sweep.toml").write_text(text)
        done = rollout("sweep", "sweep.toml", "--out", "out", "--json", cwd=tmp_path)
    # So small a model writes no valid action, and forfeits alone fail the sweep.
    assert (done.returncode, done.stderr.count("episodes were forfeits")) == (1, 2), done.stderr

    scores = json.loads(done.stdout)["report"]
    assert {cell["id"]: cell["scored"] for cell in scores["cells"]} == {
        f"{env}/{policy}": 2 for env in ("guess", "history") for policy in ("scripted", "smol")
    }
    ranked = {cell["id"] for cell in scores["cells"] if cell["ranked"]}
    assert (ranked, scores["comparisons"]) == ({"guess/scripted", "history/scripted"}, [])
    for row in rows(tmp_path / "out"):
        if row["cell"].startswith("history/"):
            assert row["first"]["observation"]["chain"] == history.origin(row["task"]["seed"])
        if row["cell"].endswith("/smol"):
            decision = row.get("last_decision") or row["steps"][-1]["decision"]
            assert decision["info"]["text"]
            assert min(row["tokens"].values()) > 0

    # With the model server gone, nothing is owed, so the same command gives the same result.
    again = rollout("sweep", "sweep.toml", "--out", "out", "--json", cwd=tmp_path)
    assert (again.returncode, json.loads(again.stdout)["resets"]) == (1, 0)
    assert json.loads(again.stdout)["report"]["cells"] == scores["cells"]
