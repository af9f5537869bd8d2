import json
import subprocess

import pytest

from tests.support import forks
from tests.support.named_server import named_url
from tests.support.processes import free_port


def rollout_check(*arguments, cwd=None):
    command = [*forks.python(), "-m", "rollout", "check", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, cwd=cwd)


def test_json():
    done = rollout_check(f"{named_url()}/slots5", "--action", '{"add": 1}', "--json")
    found = json.loads(done.stdout)
    assert done.returncode == 0
    assert [found[key] for key in ("capacity", "replayable", "volatile", "honours_seed")] == [
        5,
        True,
        [],
        True,
    ]


@pytest.mark.parametrize("adapter", ["generic", "mine:Mine"])
def test_the_settings_can_be_pasted(adapter, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("import rollout\nclass Mine(rollout.Adapter): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    url = f"{named_url()}/clock"
    arguments = [url, "--action", '{"add": 1}', "--max-sessions", "3", "--adapter", adapter]
    shown = rollout_check(*arguments, cwd=tmp_path).stdout
    python, flags = shown.split("Settings for Python:")[1].split("Settings for rollout run:")
    exec(python, names := {})
    assert (names["pool"].size, names["pool"].adapter.volatile) == (3, {"result.at"})
    assert flags.split() == ["--concurrency", "3", "--adapter", adapter, "--volatile", "result.at"]


def test_an_absent_server_exits_1_with_one_json_object():
    done = rollout_check(f"127.0.0.1:{free_port()}", "--json")
    assert (done.returncode, json.loads(done.stdout)["reachable"]) == (1, False)
    assert "cannot connect" in done.stderr


def test_a_bad_action_exits_2():
    done = rollout_check("builtin:guess", "--action", "{guess: 1}")
    assert (done.returncode, done.stdout) == (2, "")
    assert "--action is not JSON" in done.stderr
