import json

import pytest

from tests.support import runs
from tests.support.processes import ROOT
from tests.support.viewer import chat_run


def export(directory, *flags):
    out = directory / "out.jsonl"
    done = runs.rollout("export", directory, "--format", "chat", "--out", out, *flags)
    return done, list(map(json.loads, out.read_text().splitlines())) if out.exists() else None


@pytest.mark.parametrize("history", [None, 0])
def test_a_chat_has_what_was_played_and_no_slip(tmp_path, history):
    done, chats = export(chat_run(tmp_path, history=history))
    assert "Wrote 2 episodes" in done.stderr
    turn = ["user", "assistant"]
    roles = [["system", *turn, *turn]] * 2 if history is None else [["system", *turn]] * 4
    assert [[each["role"] for each in chat["messages"]] for chat in chats] == roles
    assert "Hmm." not in json.dumps(chats)
    assert chats[0]["messages"][-1]["content"].endswith('{"action": "blue"}')


def test_an_export_of_nothing_says_why_and_writes_no_file(tmp_path):
    done, chats = export(chat_run(tmp_path), "--min-score", 2)
    assert (done.returncode, chats) == (2, None)
    assert "2 without a score of 2" in done.stderr
    old = ROOT / "tests/fixtures/format1"
    done = runs.rollout("export", old, "--format", "chat", "--out", tmp_path / "old.jsonl")
    assert (done.returncode, "hold no prompts" in done.stderr) == (2, True)
    done = runs.rollout(
        "export", tmp_path, "--format", "chat", "--out", tmp_path / "episodes.jsonl"
    )
    assert "a run's own data" in done.stderr
