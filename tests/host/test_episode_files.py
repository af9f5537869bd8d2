"""`episode.files`, from a real host to scorers, run directories and the viewer."""

import json
import os
from functools import partial

import pytest

import rollout
from rollout.episodes import file_download as fetching
from rollout.episodes.files import MOST_BYTES, STORED_BYTES
from rollout.store.reader import read_rows
from rollout.store.rows import to_episode
from rollout.testing import FaultRelay
from tests.support import machines, runs
from tests.support.chat_server import chat_server
from tests.support.hosts import hosting
from tests.support.processes import ROOT
from tests.support.viewer import ask, viewing
from tests.support.writing_envs import answer, answer_with_seed, as_told, has_answer, in_folder

SCORERS = "tests.support.writing_envs"


@pytest.fixture
def env(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    return in_folder(tmp_path / "env")


def told(*actions):
    return {"tasks": [{"action": each} for each in actions], "meta": ["action"]}


async def collected(target, policy, *, pool=(), **options):
    async with (
        rollout.Pool(target, **{"size": 4, **dict(pool)}) as opened,
        rollout.collect(opened, policy, **options) as groups,
    ):
        episodes = [each async for group in groups for each in group.episodes]
    return sorted(episodes, key=lambda each: each.task_index)


def names(episode):
    return {str(each.relative_to(episode.files)) for each in episode.files.rglob("*")}


@pytest.mark.parametrize("same_start", [False, True])
async def test_each_episode_has_its_own_files_after_the_pool_has_closed(env, same_start):
    tasks = [{"seed": seed} for seed in range(8)]
    options = {"group_size": 2, "same_start": same_start, "score": answer}
    episodes = await collected(env, answer_with_seed, tasks=tasks, **options)
    assert [each.reward for each in episodes] == sorted([*range(8)] * 2)
    for each in episodes:
        assert names(each) - {"tmp"} == {"answer.txt", f"only-{each.task_index}", "tmp/note.txt"}
        assert (each.files / "tmp/note.txt").read_text() == "hello"


@pytest.mark.parametrize("setting", [machines.AS_IS, machines.DENIED])
@pytest.mark.parametrize("kind", ["Prepares", "PreparesWithAChild", "PreparesAndCounts"])
def test_a_fork_has_what_its_own_reset_and_steps_wrote(tmp_path, kind, setting):
    (tmp_path / "env").mkdir()
    (tmp_path / "env/app.py").write_text(f"from {SCORERS} import {kind} as app")
    flags = "--policy", f"{SCORERS}:sign", "--episodes", 3, "--samples", 2, "--same-start"
    python = machines.python(setting, tmp_path)
    runs.rollout("run", "./env", *flags, "--out", "out", cwd=tmp_path, python=python)
    found = [
        {each["name"] for each in row["files"]["entries"]} for row in runs.rows(tmp_path / "out")
    ]
    assert found == [{f"reset-{task}", f"sample-{n}"} for task in range(3) for n in range(2)]


async def test_they_are_there_however_it_ends_unless_its_process_died(env):
    ends = [{"shell": "echo 1 > answer.txt", "then": each} for each in ("go on", "raise", "exit")]
    gave_up, raised, died, idle = await collected(env, as_told, **told(*ends, {}))
    assert (gave_up.outcome, raised.outcome) == ("truncated", "env_error")
    assert (answer(gave_up), answer(raised)) == (1, 1)
    assert died.files is None
    assert names(idle) == set()


async def test_an_episode_that_wrote_nothing_costs_one_request_and_no_file(env, monkeypatch):
    asked, ask_host = [], fetching._ask
    monkeypatch.setattr(fetching, "_ask", lambda *it: asked.append(it) or ask_host(*it))
    monkeypatch.setattr("rollout.episodes.files.folder_for", pytest.fail)
    assert len(await collected(env, as_told, **told({}, {}))) == len(asked) == 2
    await rollout.run(env, as_told, **told({}))
    assert len(asked) == 2  # nothing in that run could have read them


async def test_a_judge_is_shown_the_files_that_it_names(env):
    shown = []

    def verdict(body):
        shown.append(json.loads(body["messages"][-1]["content"])["files"])
        return '{"score": 1}'

    actions = {"shell": "mkdir a; echo 1 > a/b.py; touch c"}, {"then": "go on"}
    large = {"shell": f"truncate -s {MOST_BYTES + 1} big"}
    async with chat_server(verdict) as server:
        judge = partial(rollout.Judge, "m", base_url=server.url, rubric="Is it right?")
        score = judge(files=["**/*.py"])
        episodes = await collected(env, as_told, metrics={"it": score}, **told(*actions, large))
    assert [each.metrics["it"] for each in episodes] == [1, 1, None]
    assert sorted(shown, key=len) == [{}, {"a/b.py": "1\n"}]
    for bad in "*.py", ["../x"], ["/x"], ["**.py"], [1]:
        with pytest.raises(rollout.UsageError, match="relative patterns"):
            judge(files=bad)


async def test_past_the_limit_only_a_score_that_needs_them_is_unknown(env):
    action = {"shell": f"echo 1 > answer.txt; truncate -s {MOST_BYTES} big"}
    [episode] = await collected(env, as_told, metrics={"found": has_answer}, **told(action))
    assert (episode.reward, episode.metrics, episode.files) == (1, {"found": None}, None)
    assert f"the limit is {MOST_BYTES:,} bytes" in episode.score_errors["found"]


async def test_they_come_whole_through_cut_links_and_small_replies(env):
    action = {"shell": "seq 20000 > answer.txt"}
    with hosting(env) as host:
        async with FaultRelay(host.url, rate=0.05, seed=1) as relay:
            pool = {"max_reply_bytes": 8000}
            episodes = await collected(relay.url, as_told, pool=pool, **told(*[action] * 4))
    assert relay.injected.total() > 3
    expected = "".join(f"{number}\n" for number in range(1, 20001))
    assert [(each.files / "answer.txt").read_text() for each in episodes] == [expected] * 4


async def test_a_public_host_and_another_server_give_none(env):
    with hosting(env, "--public") as host:
        [episode] = await collected(
            host.url, answer_with_seed, tasks=[{"seed": 1}], score=has_answer
        )
    assert (episode.outcome, episode.reward, episode.files) == ("done", None, None)
    assert "public" in episode.score_errors["reward"]
    [episode] = await collected("builtin:guess", as_told, max_steps=1, **told({"guess": 1}))
    assert (episode.outcome, episode.files) == ("truncated", None)


async def test_a_stored_run_is_rescored_and_viewed_by_its_files(env, tmp_path):
    small = {"shell": "echo 7 > answer.txt"}
    large = {"shell": f"echo 8 > answer.txt; head -c {STORED_BYTES} /dev/zero > big"}
    await rollout.run(env, as_told, out=(old := tmp_path / "old"), **told(small, large, {}))
    score = f"{SCORERS}:has_answer"
    runs.rollout("rescore", old, "--score", score, "--out", tmp_path / "new")
    rows = sorted(read_rows(tmp_path / "new"), key=lambda row: row.task_index)
    assert [row.reward for row in rows] == [1, None, 0]
    assert f"{STORED_BYTES:,} bytes" in rows[1].error
    assert answer(to_episode(rows[0])) == 7
    with viewing(old) as url:
        kept, big = ask(url, "episode", id="1")["files"]["entries"]
        assert (kept["text"], big["name"], "left_out" in big) == ("8\n", "big", True)


async def test_a_retry_keeps_no_file_of_the_earlier_attempt(env, tmp_path, monkeypatch):
    async def policy(episode):
        return json.loads(os.environ["ACTION"])

    for action in {"shell": "touch first", "then": "raise"}, {"shell": "touch second"}:
        monkeypatch.setenv("ACTION", json.dumps(action))
        options = {"retry_failed": "then" not in action, "resume": "off"}
        await rollout.run(env, policy, episodes=1, out=tmp_path / "out", **options)
    [row] = read_rows(tmp_path / "out")
    assert names(to_episode(row)) == {"second"}


async def test_a_training_record_keeps_them(env, tmp_path):
    await collected(env, answer_with_seed, tasks=[{"seed": 5}], out=tmp_path / "out")
    assert [answer(to_episode(row)) for row in read_rows(tmp_path / "out")] == [5]


def test_a_secret_variable_reaches_no_stored_file(env, tmp_path):
    key = "sk-only-on-the-command-line"
    action = {"shell": r"echo $API_KEY > text; printf '\377\0%s' $API_KEY > binary"}
    (tasks := tmp_path / "tasks.jsonl").write_text(json.dumps({"action": action}))
    flags = "--tasks", tasks, "--meta", "action", "--env-var", f"API_KEY={key}"
    runs.rollout("run", env, "--policy", f"{SCORERS}:as_told", *flags, "--out", tmp_path / "out")
    [row] = read_rows(tmp_path / "out")
    stored = {each["name"]: each.get("text") or each["base64"] for each in row.files["entries"]}
    assert stored == {"text": "***\n", "binary": "/wAqKio="}
