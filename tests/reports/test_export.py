import itertools
import json

import pytest

import rollout
from tests.support import runs
from tests.support.chat_server import chat_server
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


def test_an_existing_file_is_replaced_only_if_asked(tmp_path):
    (chat_run(tmp_path) / "out.jsonl").write_text('"mine"')
    done, kept = export(tmp_path)
    assert (done.returncode, kept, "--overwrite" in done.stderr) == (2, ["mine"], True)
    assert export(tmp_path, "--overwrite", "--min-score", 2)[1] == ["mine"]
    assert len(export(tmp_path, "--overwrite")[1]) == 2


async def test_no_window_holds_a_slip_or_a_reply_that_was_not_chosen(tmp_path):
    guesses = itertools.count(1)

    def answer(body):
        return "Hmm." if (guess := next(guesses)) == 4 else json.dumps({"guess": guess})

    async with (
        chat_server(answer) as server,
        rollout.ModelPolicy("m", base_url=server.url, history=1, reprompts=1) as model,
    ):

        async def first_of_two(episode):
            chosen = await model(episode)
            if not episode.steps:
                await model(episode)
            return chosen

        await rollout.run("builtin:guess", first_of_two, episodes=1, max_steps=4, out=tmp_path)
    replies = [
        [json.loads(e["content"])["guess"] for e in chat["messages"] if e["role"] == "assistant"]
        for chat in export(tmp_path)[1]
    ]
    assert replies == [[1, 3], [3, 5], [5, 6]]
