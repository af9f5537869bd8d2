"""Episodes that go on from their stored steps, after a kill, a stop or a failure."""

import functools
import itertools
import json
import os
import random
import signal
from collections import Counter

import anyio
import httpx
import pytest
from aiohttp import web
from pydantic import BaseModel

import rollout
from rollout import Harness, ModelPolicy, Players, RetryPolicy
from rollout.episodes.policy import as_async
from rollout.runs.policy_state import PolicyState
from rollout.store.reader import read_rows
from rollout.store.unfinished import Unfinished
from tests.support import runs
from tests.support.billing import CALL, PRICE, USAGE
from tests.support.chat_server import chat_server, completion
from tests.support.prefixes import SCHEMA, adding_env, fickle
from tests.support.processes import ROOT, until
from tests.support.scripted import observation, scripted

LONG = f"{ROOT}/tests/support/long_env.py:LongEnv"
ONCE = RetryPolicy(attempts=1)


def priced(body):
    return completion(fickle(body), usage=USAGE)


def model(server, **more):
    given = {"schema": SCHEMA, "reprompts": 9, "seed": 1, "price": PRICE, "retry": ONCE}
    return ModelPolicy("m", base_url=server.url, **given | more)


def asked(server):
    return Counter(json.dumps(body) for body in server.bodies)


def played(directory):
    """What must not depend on a stop."""
    names = ("task", "first", "steps", "turns", "messages", "reward", "tokens", "files", "redrawn")
    return [{name: row.get(name) for name in names} for row in runs.rows(directory)]


def left(directory):
    return sorted((directory / "unfinished").glob("*"))


async def run(env, policy, out, **more):
    given = {"episodes": 2, "max_steps": 12, "reuse": False} | more
    return await rollout.run(env if isinstance(env, str) else env.url, policy, out=out, **given)


async def stop_at(count, server, *arguments, **options):
    """Cancel the run when the model has had so many requests, and is answering none."""
    async with anyio.create_task_group() as group:
        group.start_soon(functools.partial(run, *arguments, **options))
        await until(lambda: len(server.bodies) >= count)
        group.cancel_scope.cancel()


def holding(answer, limit):
    async def hold(body):
        limit["seen"] = limit.get("seen", 0) + 1
        if limit["seen"] > limit["at"]:
            await until(lambda: limit["at"] > 10**6)
        return answer(body)

    return hold


async def test_after_kills_at_most_one_call_is_repeated_for_each_episode_in_flight(tmp_path):
    async with chat_server(priced) as server:
        flags = ["run", LONG, "--model", "m", "--base-url", server.url, "--episodes", 6]
        flags += ["--concurrency", 4, "--reprompts", 9, "--price", json.dumps(PRICE), "--json"]
        flags += ["--system", "Add."]

        async def finish(out):
            done = await anyio.to_thread.run_sync(runs.rollout, *flags, "--out", out)
            assert done.returncode == 0, done.stderr
            return json.loads(done.stdout)

        await finish(tmp_path / "whole")
        needed, repeats = asked(server), 0
        server.bodies.clear()
        for count in (14, 130):
            with runs.started(*flags, "--out", tmp_path / "killed") as process:
                await until(lambda count=count: len(server.bodies) >= count)
                process.send_signal(signal.SIGKILL)
                await anyio.to_thread.run_sync(process.wait)
            assert (asked(server) - needed).total() <= repeats
            repeats += 4
        with left(tmp_path / "killed")[0].open("ab") as file:
            file.write(b'{"steps":[{"action":')
        result = await finish(tmp_path / "killed")
    assert (asked(server) - needed).total() <= repeats and not needed - asked(server)
    assert result["continued"] and (result["restarted"], result["unknown"]) == (0, 0)
    assert played(tmp_path / "killed") == played(tmp_path / "whole")
    assert result["cost"] == pytest.approx(CALL * needed.total())
    assert result["spent"] <= CALL * (needed.total() + repeats + 0.5)
    assert not (tmp_path / "killed" / "unfinished").exists()


async def test_a_run_that_ran_out_of_money_pays_for_nothing_twice(tmp_path):
    async with adding_env() as env, chat_server(priced) as server:
        await run(env, model(server), tmp_path / "whole", episodes=1)
        needed = asked(server)
        server.bodies.clear()
        for calls in (1, 3, 4, 9, 100):
            policy = model(server, max_cost=CALL * (calls + 0.5))
            result = await run(env, policy, tmp_path / "run", episodes=1)
    assert result.ok and asked(server) == needed
    assert result.spent == pytest.approx(CALL * needed.total()) == result.cost
    assert played(tmp_path / "run") == played(tmp_path / "whole")


async def test_each_player_goes_on_with_its_own_chat(tmp_path):
    async def answer(socket, action):
        await socket.send(observation({"seed": action["add"] % 2}))

    def players(**more):
        policies = {0: model(server, system="Zero.", **more), 1: model(server, **more)}
        return Players(policies, turn="observation.seed", paid_to="mover")

    async with scripted(answer) as env, chat_server(priced) as server:
        await run(env, players(), tmp_path / "whole", episodes=1)
        needed = asked(server)
        server.bodies.clear()
        for calls in (2, 7, 100):
            policy = players(max_cost=CALL * (calls + 0.5))
            [cell] = (await run(env, policy, tmp_path / "run", episodes=1)).cells
    assert (cell.problem, cell.continued) == (None, 1)
    assert asked(server) == needed
    [resumed], [whole] = (list(read_rows(tmp_path / name)) for name in ("run", "whole"))
    assert (resumed.steps, resumed.rewards) == (whole.steps, whole.rewards)


@pytest.mark.parametrize("change", ["nothing", "policy", "reply", "key"])
async def test_a_stopped_episode_starts_again_if_anything_differs(tmp_path, monkeypatch, change):
    monkeypatch.setenv("MY_API_KEY", key := "sk-0123456789abcdef")
    limit, note = {"at": 8}, {"note": key}
    answer = holding(lambda body: f'{key} {{"add": 1}}', limit)
    async with adding_env(note.copy) as env, chat_server(answer) as server:
        await stop_at(9, server, env, model(server), tmp_path, episodes=1)
        assert key.encode() not in left(tmp_path)[0].read_bytes()
        limit["at"] = 10**9
        note["note"] = "other" if change == "reply" else key
        if change == "key":
            monkeypatch.delenv("MY_API_KEY")
        policy = model(server, temperature=0.5 if change == "policy" else None)
        [cell] = (await run(env, policy, tmp_path, episodes=1)).cells
    assert (cell.continued, cell.restarted) == ((1, 0) if change == "nothing" else (0, 1))
    assert len(server.bodies) == 9 + (4 if change == "nothing" else 12)
    assert server.bodies[8] == server.bodies[9] or change != "nothing"
    assert (cell.mean_reward, cell.unknown, left(tmp_path)) == (12, 0, [])


async def test_short_episodes_write_nothing(tmp_path, monkeypatch):
    lines = []
    monkeypatch.setattr(Unfinished, "writer", lambda *_: lambda *line: lines.append(line))
    monkeypatch.setattr("rollout.runs.episode_keeper._SLOW_EPISODE", 60)
    monkeypatch.setattr("rollout.runs.episode_keeper._SLOW_FUNCTION", 60)
    async with adding_env() as env, chat_server(lambda body: '{"add": 1}') as server:
        await run(env, runs.adding, tmp_path / "fast", max_steps=8)
        await run(env, model(server), tmp_path / "short", max_steps=5)
        assert not lines
        await run(env, model(server), tmp_path / "long", max_steps=200, episodes=1)
    sizes = [len(line) for line, _ in lines[2:]]
    assert len(lines) == 201 and max(sizes) < 1.2 * sizes[0]


async def test_a_disk_that_takes_no_steps_loses_no_row(tmp_path):
    (tmp_path / "unfinished").write_text("not a folder")
    async with adding_env() as env, chat_server(priced) as server:
        assert (await run(env, model(server), tmp_path)).ok
    assert len(runs.rows(tmp_path)) == 2


@pytest.mark.parametrize(("status", "unknown"), [(503, 0), (504, 1)])
async def test_a_retry_goes_on_from_the_models_failure(tmp_path, status, unknown):
    count = itertools.count()

    def answer(body):
        return web.Response(status=status) if next(count) == 35 else priced(body)

    options = {"concurrency": 1, "episodes": 3}
    async with adding_env() as env, chat_server(answer) as server:
        assert (await run(env, model(server), tmp_path / "run", **options)).cells[0].failed == 1
        result = await run(env, model(server), tmp_path / "run", retry_failed=True, **options)
        calls = len(server.bodies)
        await run(env, model(server), tmp_path / "whole", **options)
    [cell] = result.cells
    assert calls == len(server.bodies) - calls + 1
    assert (cell.continued, cell.failed, cell.unknown) == (1, 0, unknown)
    assert [it["steps"] for it in played(tmp_path / "run")] == [
        it["steps"] for it in played(tmp_path / "whole")
    ]
    assert sum(bool(row.redrawn) for row in read_rows(tmp_path / "run")) == unknown
    assert result.spent == pytest.approx(CALL * (calls - 1))


@pytest.mark.parametrize(("seconds", "calls"), [(0.02, 2), (0, 11)])
async def test_a_functions_steps_are_on_the_disk_before_its_next_call(tmp_path, seconds, calls):
    kept = []

    async def act(episode):
        kept.append(b"".join(it.read_bytes() for it in left(tmp_path)).count(b'"observation"'))
        if seconds:
            await anyio.sleep(seconds)
        return {"add": 1}

    async with adding_env() as env:
        await run(env, act, tmp_path, episodes=1)
    assert kept[calls - 1] >= calls - 1


async def test_no_replay_is_kept_if_one_beside_it_differs(tmp_path):
    limit, luck = {"at": 10}, {"has_turned": False}

    async def answer(socket, action):
        is_last = luck["has_turned"] and luck.setdefault("socket", socket) is socket
        if is_last:  # the others have played to their end by then
            await until(lambda: len(env.steps) >= luck["steps"] + 25)
        luck["has_turned"] &= not is_last
        await socket.send(observation({"luck": is_last}))

    async with (
        scripted(answer) as env,
        chat_server(holding(lambda body: completion('{"add": 1}', usage=USAGE), limit)) as server,
    ):
        policy = model(server)
        await stop_at(13, server, env, policy, tmp_path, episodes=3)
        limit["at"], luck["has_turned"], luck["steps"] = 10**9, True, len(env.steps)
        stopped = len(left(tmp_path))
        result = await run(env, policy, tmp_path, episodes=3)
    [cell] = result.cells
    assert (cell.continued, cell.restarted, cell.unknown) == (0, stopped, 0)
    assert cell.cost == pytest.approx(CALL * 36) and result.spent > CALL * 46


async def test_a_retry_is_a_second_try_if_the_env_fails_by_chance(tmp_path):
    count = itertools.count()

    async def answer(socket, action):
        error = {"type": "error", "data": {"code": "EXECUTION_ERROR", "message": "bad luck"}}
        await socket.send(json.dumps(error) if next(count) % 2 else observation(done=True))

    options = {"episodes": 8, "max_failure_rate": 1}
    async with scripted(answer) as env:
        [first] = (await run(env, runs.adding, tmp_path, **options)).cells
        [cell] = (await run(env, runs.adding, tmp_path, retry_failed=True, **options)).cells
    assert (first.failed, cell.failed, cell.mean_range) == (4, 2, first.mean_range)


async def test_a_retry_sends_the_action_that_failed_again(tmp_path):
    count = itertools.count()

    async def answer(socket, action):
        error = {"type": "error", "data": {"code": "EXECUTION_ERROR", "message": "no database"}}
        await socket.send(json.dumps(error) if next(count) == 5 else observation(action))

    async with scripted(answer) as env, chat_server(lambda body: '{"add": 1}') as server:
        await run(env, model(server), tmp_path, concurrency=1)
        [cell] = (await run(env, model(server), tmp_path, retry_failed=True)).cells
    assert (len(server.bodies), cell.continued, cell.mean_range) == (24, 1, (12, 12))
    assert not any(row.redrawn for row in read_rows(tmp_path))


async def counting_agent(context):
    for _ in range(3):
        await context.step({"add": 1})
    return "three"


@pytest.mark.parametrize("is_harness", [False, True])
async def test_a_finished_episode_is_scored_again_with_no_new_call(
    tmp_path, monkeypatch, is_harness
):
    def score(episode):
        assert episode.task_index or "MENDED" in os.environ
        return len(episode.steps) + len(episode.answer or "") + episode.usage.get("prompt", 0)

    async with (
        adding_env() as env,
        chat_server(lambda body: "No." if body["messages"][6:] else '{"add": 1}') as server,
    ):
        policy = model(server, reprompts=0)
        if is_harness:
            policy = Harness(counting_agent, "m", base_url=server.url)
        await run(env, policy, tmp_path, score=score)
        monkeypatch.setenv("MENDED", "1")
        server.bodies.clear()
        [cell] = (await run(env, policy, tmp_path, score=score, retry_failed=True)).cells
    assert (server.bodies, cell.continued, cell.unknown) == ([], 1, 0)
    assert [row.reward for row in read_rows(tmp_path)] == [8 if is_harness else 43] * 2


def forgetful(log):
    async def act(episode):
        with log.open("a") as file:
            file.write(f"{len(episode.steps)}\n")
        if len(episode.steps) == 5 and not log.with_suffix(".up").exists():
            raise ConnectionRefusedError
        return {"add": 1}

    return act


def remembering(log):
    counts, inner = Counter(), forgetful(log)

    async def act(episode):
        try:
            await inner(episode)
        except ConnectionRefusedError:
            counts.clear()
            raise
        counts[episode.task_index] += 1
        return {"add": counts[episode.task_index]}

    return act


@pytest.mark.parametrize(("make", "calls", "total"), [(forgetful, 9, 8), (remembering, 14, 36)])
async def test_a_function_goes_on_only_if_it_remembers_nothing(tmp_path, make, calls, total):
    log, out = tmp_path / "log", tmp_path / "run"
    async with adding_env() as env:
        await run(env, make(log), out, episodes=1, max_steps=8)
        log.with_suffix(".up").touch()
        await run(env, make(log), out, episodes=1, max_steps=8, retry_failed=True)
    assert len(log.read_text().split()) == calls
    assert runs.rows(out)[0]["steps"][-1]["observation"] == {"total": total}


async def test_a_slow_function_goes_on_with_its_typed_actions(tmp_path):
    class Typed(rollout.Adapter):
        action_model = Add

    log, out = tmp_path / "log", tmp_path / "run"

    async def act(episode):
        await anyio.sleep(0.02)
        with log.open("a") as file:
            file.write(f"{len(episode.steps)}\n")
        return Add(add=episode.steps[-1].action.add + 1 if episode.steps else 1)

    async with adding_env() as env:
        async with anyio.create_task_group() as group:
            group.start_soon(functools.partial(run, env, act, out, episodes=1, adapter=Typed()))
            await until(lambda: len(env.steps) >= 4)
            group.cancel_scope.cancel()
        await run(env, act, out, episodes=1, adapter=Typed())
    assert log.read_text().split() == list(map(str, range(12)))
    assert runs.rows(out)[0]["steps"][-1]["observation"] == {"total": 78}


class Add(BaseModel):
    add: int


CALLS, PLANS, TRIES, FAILED, LOG = 0, {}, Counter(), set(), []
RANDOM, CLIENT = random.Random(), httpx.Headers()


def by_plans(episode):
    if episode.task_index not in PLANS:
        PLANS[episode.task_index] = [1, 2]
    plan = PLANS[episode.task_index]
    action = plan.pop()
    return {"add": action}


def by_default(episode, seen=[]):  # noqa: B006
    seen.append(1)
    return len(seen)


def by_iterator(plan=iter(range(9))):  # noqa: B008
    return lambda episode: next(plan)


def quitting(episode):
    TRIES[episode.task_index] += 1
    if TRIES[episode.task_index] > 9:
        raise rollout.EndEpisode


class Chats:
    def __init__(self):
        self.chats = {}

    def chat_of(self, episode):
        return self.chats.setdefault(id(episode), [])

    def __call__(self, episode):
        self.chat_of(episode).append(episode.observation)
        return len(self.chat_of(episode))


class Counting:
    calls = 0

    def __call__(self, episode):
        self.calls += 1
        return RANDOM.random()


def keeping_books(episode):
    global CALLS
    CALLS += 1
    TRIES[episode.task_index] += 1
    LOG.append((CALLS, len(LOG)))
    if episode.task_index not in FAILED:
        FAILED.add(episode.task_index)
    tries = TRIES[episode.task_index]
    if tries == 99:
        raise RuntimeError(FAILED)
    return CLIENT.get("add", RANDOM.random())


@pytest.mark.parametrize(
    ("policy", "remembers"),
    [
        *[(each, True) for each in (by_plans, by_default, by_iterator(), quitting, Chats())],
        (functools.partial(by_default, seen=[]), True),
        (lambda episode: by_default(episode), True),
        (rollout.batched(lambda episodes: [by_default(it) for it in episodes]), True),
        *[(each, False) for each in (keeping_books, Counting(), lambda episode: json.dumps(PLANS))],
    ],
)
async def test_what_a_function_acts_on_is_seen(policy, remembers):
    state = PolicyState(policy)
    await as_async(policy)(rollout.Episode({}))
    assert state.has_changed() == remembers
