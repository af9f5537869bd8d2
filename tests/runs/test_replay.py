import json
from functools import partial

import anyio
import pytest

from rollout import Pool, collect, report
from rollout.runs.reply_changes import changes
from rollout.store.format import Cell, Row
from rollout.store.reader import read_manifest
from tests.support import runs
from tests.support.by_hand import HARD, RIGHT, by_hand
from tests.support.mcp_server import mcp_url
from tests.support.processes import ROOT
from tests.support.viewer import chat_run

LEDGER = "local:tests.support.ledger:Ledger"


def play(out, *flags, episodes=20):
    policy = ["--policy", "tests.support.runs:adding"]
    done = runs.rollout("run", LEDGER, *policy, "--episodes", episodes, "--out", out, *flags)
    assert done.returncode == 0, done.stderr
    return out


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return play(tmp_path_factory.mktemp("ledger"))


def replay(directory, change, *flags):
    done = runs.rollout("replay", directory, LEDGER, "--json", *flags, env={"CHANGE": change})
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def test_an_unchanged_env_passes_and_one_field_of_one_step_is_found(stored):
    code, result = replay(stored, "")
    assert (code, result["same"], result["fields"]) == (0, 20, [])
    code, result = replay(stored, "field")
    assert (code, result["same"], result["different"]) == (1, 19, 1)
    found = {"field": "books.total", "step": 7, "was": "20", "now": "21"}
    assert result["fields"] == [{"episodes": 1, "episode": "run:13.0", **found}]
    shown = runs.rollout("replay", stored, LEDGER, env={"CHANGE": "field"}).stdout
    assert "books.total in 1 episode, first at step 7 of run:13.0" in shown


def test_new_rewards_are_stored_where_the_observations_stand(stored, tmp_path):
    code, result = replay(stored, "both", "--out", tmp_path)
    assert (code, result["stored"]) == (1, 19)
    assert {each["field"]: each["episodes"] for each in result["fields"]} == {
        "reward": 20,
        "books.total": 1,
    }
    [cell] = report(tmp_path).cells
    assert (cell.mean, cell.owed) == (18, 1)
    assert replay(tmp_path, "pay")[0] == 0
    assert (
        "holds episodes already" in runs.rollout("replay", stored, LEDGER, "--out", stored).stderr
    )


def test_a_score_from_the_state_is_compared_and_can_be_new(tmp_path):
    play(tmp_path / "a", "--score", "state.audit", episodes=3)
    code, result = replay(tmp_path / "a", "state")
    assert (code, [(e["field"], e["was"], e["now"]) for e in result["fields"]]) == (
        1,
        [("(score)", "5.0", "7.0")],
    )
    play(tmp_path / "b", "--max-steps", 4, episodes=3)
    assert replay(tmp_path / "b", "", "--score", "state.audit", "--out", tmp_path / "c")[0] == 0
    assert [(e["reward"], e["outcome"]) for e in runs.rows(tmp_path / "c")] == [
        (5, "truncated")
    ] * 3


def test_volatile_fields_are_passed_over_and_a_crash_is_named(tmp_path):
    play(tmp_path, episodes=5)
    assert replay(tmp_path, "clock")[0] == 1
    assert replay(tmp_path, "clock", "--volatile", "at")[0] == 0
    with runs.started("replay", tmp_path, LEDGER, "--json", env={"CHANGE": "crash"}) as process:
        [found] = json.loads(process.communicate(timeout=200)[0])["fields"]  # after its traceback
    assert (found["field"], found["step"], "no such account" in found["now"]) == (
        "(failure)",
        2,
        True,
    )


def test_a_models_run_is_replayed_with_no_model_and_keeps_its_turns(tmp_path):
    old = chat_run(tmp_path / "old")
    assert "give ENV" in runs.rollout("replay", old).stderr
    done = runs.rollout(
        "replay", old, "local:tests.support.viewer:Picture", "--out", tmp_path / "new"
    )
    assert done.returncode == 0, done.stdout
    assert runs.rows(tmp_path / "new") == runs.rows(old)


def test_a_released_run_is_replayed_at_its_stored_address(tmp_path):
    old = ROOT / "tests/fixtures/format1"
    done = runs.rollout("replay", old, "--out", tmp_path)
    assert (done.returncode, "every reply is the same" in done.stdout) == (0, True), done.stdout
    assert [each.mean for each in report(tmp_path).cells] == [e.mean for e in report(old).cells]


def calls_a_tool(episode):
    return {"type": "call_tool", "tool_name": "send", "arguments": {"word": "hi"}}


def test_side_effects_are_repeated_only_when_asked(stored, tmp_path):
    assert "add --force" in runs.rollout("replay", stored, LEDGER, "--resume", "off").stderr
    flags = ["--policy", "tests.runs.test_replay:calls_a_tool", "--max-steps", 1, "--episodes", 1]
    runs.rollout("run", f"{mcp_url()}/stock", *flags, "--out", tmp_path)
    refused = runs.rollout("replay", tmp_path)
    assert (refused.returncode, "call tools" in refused.stderr) == (2, True)
    assert runs.rollout("replay", tmp_path, "--force").returncode == 0


def test_an_error_that_the_env_no_longer_raises_is_a_change(tmp_path):
    flags = ["--policy", "tests.support.runs:adding", "--episodes", 5, "--penalty", -1]
    for arguments in (
        ["run", LEDGER, *flags, "--out", tmp_path / "a"],
        ["replay", tmp_path / "a", LEDGER],
    ):
        with runs.started(*arguments, env={"CHANGE": "crash"}) as process:
            assert process.wait(200) == 0
    code, result = replay(tmp_path / "a", "", "--out", tmp_path / "b")
    [found] = result["fields"]
    assert (code, result["stored"], found["step"], found["now"]) == (1, 4, 2, "a reply")


def test_metrics_and_a_named_function_are_compared(tmp_path):
    score = ["--score", "tests.runs.test_replay:audited"]
    play(tmp_path, *score, "--metric", "audit=state.audit", episodes=2)
    assert replay(tmp_path, "", *score)[0] == 0
    assert [each["field"] for each in replay(tmp_path, "state", *score)[1]["fields"]] == [
        "(score)",
        "(metric audit)",
    ]


def audited(episode):
    return episode.readings["state"]["audit"]


def test_the_new_directory_names_the_env_that_paid(stored, tmp_path):
    replay(stored, "", "--env-var", "CHANGE=pay", "--out", tmp_path)
    flags = ["--policy", "tests.support.runs:adding", "--episodes", 201, "--out", tmp_path]
    assert "env_vars was" in runs.rollout("run", LEDGER, *flags).stderr


@pytest.mark.parametrize(
    ("beside", "settings", "policy_could_see"),
    [
        ({}, {}, True),
        ({"a": 1}, {}, False),
        ({"a": 1}, {"args": {"show_metadata": True}}, True),
        ({"a": 1}, {"model": "of an older release"}, True),
    ],
)
def test_metadata_that_a_model_was_shown_is_an_observation(beside, settings, policy_could_see):
    named = {"cell": "run", "task_index": 0, "task": {}, "sample": 0, "outcome": "done"}
    old, new = (
        Row(**named, reward=None, first={"observation": {**beside, "metadata": {"ask": each}}})
        for each in ("2+2?", "3+3?")
    )
    cell = Cell(id="run", env="", policy="", episodes=1, settings=settings)
    assert [each.policy_could_see for each in changes(old, new, cell)] == [policy_could_see]


def test_an_episode_that_crashed_its_env_keeps_its_penalty(tmp_path):
    play(tmp_path / "a", "--penalty", -10, "--env-var", "CHANGE=exit", episodes=4)
    done = runs.rollout("replay", tmp_path / "a", LEDGER, "--out", tmp_path / "b")
    assert done.returncode == 0 and "crashed the env, in 2 episodes" in done.stdout
    assert runs.rows(tmp_path / "b") == runs.rows(tmp_path / "a")


async def right(episode):
    return RIGHT


@pytest.mark.parametrize(
    ("transport", "ids"), [(None, "body"), ("http", "header"), (None, "global")]
)
async def test_a_training_record_is_replayed_in_its_stored_wire(transport, ids, tmp_path):
    async with by_hand(session=ids, action="bare") as server:
        async with (
            Pool(server.url, size=1, transport=transport) as pool,
            collect(pool, right, [HARD] * 2, out=tmp_path) as groups,
        ):
            assert len([each async for each in groups]) == 2
        [cell] = read_manifest(tmp_path).cells
        assert (cell.wire["transport"], cell.wire["action"]) == ("http", "bare")
        done = await anyio.to_thread.run_sync(runs.rollout, "replay", tmp_path)
    assert (done.returncode, "Replayed 2 episodes" in done.stdout) == (0, True), done.stdout


def test_a_step_that_is_no_longer_truncated_is_a_change():
    named = {"cell": "run", "task_index": 0, "task": {}, "sample": 0, "outcome": "done"}
    old, new = (
        Row(**named, reward=None, first={"observation": {}}, steps=[{"done": True, **each}])
        for each in ({"truncated": True}, {})
    )
    [found] = changes(old, new, Cell(id="run", env="", policy="", episodes=1))
    assert (found.field, found.step, found.was, found.now) == ("truncated", 1, "true", "false")


def test_an_episode_that_was_cut_by_default_is_scored_by_neither_command(tmp_path):
    (tmp_path / "loop.py").write_text(
        "class Loop:\n    def reset(self, seed=None): return {}\n"
        "    def step(self, action): return {'observation': {}, 'reward': 1, 'done': False}\n"
    )
    env, rollout = "local:loop.py:Loop", partial(runs.rollout, cwd=tmp_path)
    rollout("run", env, "--policy", "tests.support.runs:adding", "--episodes", 1, "--out", "a")
    assert rollout("rescore", "a", "--score", "max", "--out", "b").returncode == 1
    assert rollout("replay", "a", env, "--out", "c").returncode == 0
    for [row] in (runs.rows(tmp_path / name) for name in "abc"):
        assert (row["reward"], "--max-steps" in row["score_errors"]["reward"]) == (None, True)
