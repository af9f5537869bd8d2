"""Sessions that share a process play the episodes that they would play alone."""

import asyncio
import json
import os
import signal
from collections import Counter
from contextlib import AsyncExitStack

import numpy as np
import psutil
import pytest

import rollout
from rollout import EnvError, Local, Pool, ProtocolError, RetryPolicy, StepTimeout, Timeouts
from rollout.pool import env_settings
from rollout.testing import FaultRelay
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import ConnectFailed
from rollout_transports.link import LinkSettings
from rollout_transports.packs import PackConnector
from tests.support import packed_envs
from tests.support.hosts import hosting, is_running, lines_of
from tests.support.processes import until

ENVS = "local:tests.support.packed_envs"
VAULT = f"{ENVS}:Vault"
TELL, LOOK = {"do": "tell"}, {"do": "look"}


@pytest.fixture(autouse=True)
def one_pack(monkeypatch):
    """All sessions are neighbours, however many cores the machine has."""
    monkeypatch.setattr(env_settings, "cores", lambda: 1)


@pytest.fixture
def vault(log):
    return Local(VAULT, shared=log, pack=True)


async def seen_by(env, action):
    return (await env.step(action)).observation


def first_draws(log):
    """The name and the draws of every reset that has run."""
    lines = (line.split(" ", 2) for line in lines_of(log, "reset"))
    return [(name, json.loads(drawn)) for _, name, drawn in lines]


async def play_all(pool, policy, tasks, **options):
    async with rollout.collect(pool, policy, tasks, **options) as groups:
        return [each async for group in groups for each in group.episodes]


@pytest.mark.parametrize(
    "spec", [f"{ENVS}:DrawsWhenBuilt", "local:tests.support.packed_numpy:Arrays"]
)
async def test_a_seeded_episode_equals_the_one_in_its_own_process(spec):
    async def play(**options):
        async with Pool(spec, size=4, **options) as pool, pool.sessions(4) as envs:
            for env, seed in zip(envs, [1, None, 2**40, None], strict=True):
                await env.reset(seed=seed)
            for turn in range(3):
                await pool.gather_steps(envs[turn:], [{}] * (4 - turn))
            await envs[1].reset(seed=1)
            return [(await seen_by(env, TELL))["drawn"] for env in envs]

    packed, alone = await play(pack=True), await play()
    assert packed[:3] == alone[:3]
    assert packed[0][0] == packed[1][0]
    assert not set(packed[3][0]) & set(alone[3][0])


@pytest.mark.parametrize("pack", [True, False])
async def test_a_library_that_the_first_reset_imports_is_seeded_for_it(pack):
    spec = f"{ENVS}:ImportsNumpyLate"
    async with Pool(spec, size=3, pack=pack) as pool, pool.sessions(3) as [*seeded, other]:
        for env in seeded:
            await env.reset(seed=1)
        await other.reset()  # another kind of reset, so there is another trial
        for env in seeded:
            drawn = (await seen_by(env, TELL))["drawn"]
            assert [each[5] for each in drawn] == list(np.random.RandomState(1).normal(size=2))


@pytest.mark.parametrize("reuse", [False, True])
async def test_unseeded_episodes_differ_and_only_reuse_keeps_the_env(reuse):
    async with Pool(VAULT, size=3, pack=True, reuse=reuse) as pool, pool.sessions(3) as envs:
        drawn = []
        for _ in range(3):
            await pool.gather_resets(envs)
            drawn += [(await seen_by(env, TELL))["drawn"] for env in envs]
        looks = [await seen_by(env, LOOK) for env in envs]
    numbers = [number for episode in drawn for draws in episode for number in draws[:5]]
    assert len(set(numbers)) == len(numbers) == 90
    assert len({each["pid"] for each in looks}) == 1
    assert {each["resets"] for each in looks} == {3 if reuse else 1}


@pytest.mark.parametrize("name", ["InContext", "AsyncInContext"])
async def test_each_session_has_its_own_context_variables(name):
    async with Pool(f"{ENVS}:{name}", size=3, pack=True) as pool, pool.sessions(3) as envs:
        for secret, env in enumerate(envs):
            await env.reset(secret=secret)
        assert [(await seen_by(env, {}))["secret"] for env in envs] == [0, 1, 2]


async def test_each_session_has_its_own_tools():
    async def add(env, number):
        call = {"type": "call_tool", "tool_name": "add", "arguments": {"number": number}}
        return (await seen_by(env, call))["result"]["data"]

    spec = "local:tests.support.packed_openenv:Tally"
    async with Pool(spec, size=2, pack=True) as pool, pool.sessions(2) as [one, other]:
        await pool.gather_resets([one, other])
        assert [await add(one, 1), await add(other, 10), await add(one, 2)] == [1, 10, 3]
        await one.reset()
        assert [await add(one, 5), await add(other, 10)] == [5, 20]


async def test_cuts_run_every_step_once(vault, log):
    def policy(episode):
        return TELL | {"last": len(episode.steps) == 4}

    async with Pool(vault, size=4, chaos=0.15) as pool:
        episodes = await play_all(pool, policy, [{}] * 60)
    assert {(each.outcome, each.attempts) for each in episodes} == {("done", 1)}
    assert (pool.stats().lost, pool.stats().replays) == (0, 0)
    seen = [step.observation for each in episodes for step in each.steps]
    assert Counter(lines_of(log, "step")) == {f"step {s['name']} {s['steps']}": 1 for s in seen}


@pytest.mark.parametrize("fault", ["before", "after", "idle"])
async def test_each_kind_of_cut_at_a_batch_and_at_a_crash(vault, log, monkeypatch, fault):
    relays = []

    def planned_only(endpoint, **_):
        relays.append(FaultRelay(endpoint))
        return relays[-1]

    monkeypatch.setattr("rollout.pool.pool.FaultRelay", planned_only)
    async with Pool(vault, size=3, chaos=0.5) as pool, pool.sessions(3) as envs:
        relays[0].plan(fault)
        await pool.gather_resets(envs)
        relays[0].plan(fault, fault)
        steps = await pool.gather_steps(envs, [{"do": "pad", "n": 200_000}] * 3)
        assert [len(each.observation["pad"]) for each in steps] == [200_000] * 3
        assert relays[0].injected[fault] >= 2
        assert (len(lines_of(log, "step")), pool.stats().replays) == (3, 0)
        relays[0].plan(fault)
        with pytest.raises(EnvError) as crash:
            await envs[0].step({"do": "crash"})
        assert crash.value.code == "CRASHED"
        assert (await seen_by(envs[1], {}))["steps"] == 2


@pytest.mark.parametrize("fate", ["crash", "hang", "killed from outside"])
async def test_neighbours_come_back_with_their_hidden_state(vault, log, fate):
    timeouts = Timeouts(step=2 if fate == "hang" else 120)
    async with AsyncExitStack() as stack:
        pool = await stack.enter_async_context(Pool(vault, size=7, timeouts=timeouts))
        before, bad, after, idle, seeded, fresh = await stack.enter_async_context(pool.sessions(6))
        await pool.gather_resets([before, bad, after, idle, seeded])
        pid = (await seen_by(seeded, LOOK))["pid"]
        await seeded.reset(seed=5)
        await pool.gather_steps([before, bad, after, idle, seeded], [{}] * 5)
        [fork] = await stack.enter_async_context(idle.fork(1))
        known = first_draws(log)
        if fate == "killed from outside":
            os.kill(pid, signal.SIGKILL)
            fate = None
        first, blamed, last = await asyncio.gather(
            before.step({}), bad.step({"do": fate}), after.step({}), return_exceptions=True
        )
        assert first.observation == last.observation == {"steps": 2}
        if fate == "crash":
            assert blamed.code == "CRASHED"
        else:
            assert isinstance(blamed, StepTimeout) if fate else blamed.observation == {"steps": 2}
        told = [await seen_by(env, TELL) for env in (before, after, idle, seeded, fork)]
        assert [each["steps"] for each in told] == [3, 3, 2, 2, 2]
        assert told[2] == told[4]
        assert all(each in known for each in first_draws(log))
        await fresh.reset()
        assert (await seen_by(fresh, LOOK))["pid"] != pid
        assert pool.stats().lost == 0


async def test_a_reused_env_is_replayed_with_the_draws_of_its_latest_episode(vault, log):
    async with Pool(vault, size=2, reuse=True) as pool, pool.sessions(2) as [env, bad]:
        await pool.gather_resets([env, bad])
        await env.reset()
        latest = first_draws(log)[-1]
        with pytest.raises(EnvError):
            await bad.step({"do": "crash"})
        told = await seen_by(env, TELL)
    assert (told["name"], told["drawn"][0]) == latest


async def test_waiting_for_neighbours_that_hang_does_not_use_up_the_retries():
    """The second hang begins before the innocent step is sent again, and outlasts the deadline."""
    options = {"timeouts": Timeouts(step=2), "retry": RetryPolicy(deadline=1.9), "pack": True}
    async with Pool(VAULT, size=3, **options) as pool, pool.sessions(3) as [one, two, innocent]:
        await pool.gather_resets([one, two, innocent])
        for _ in range(5):  # so that its replay is the last to end
            await innocent.step({})
        hangs = [each.step({"do": "hang"}) for each in (one, two)]
        *failed, step = await asyncio.gather(*hangs, innocent.step({}), return_exceptions=True)
    assert [type(each) for each in failed] == [StepTimeout] * 2
    assert step.observation == {"steps": 6}


async def test_only_the_episodes_that_crash_are_penalised(vault, log):
    def policy(episode):
        crashes = episode.task_index % 8 == 3 and len(episode.steps) == 1
        return {"do": "crash"} if crashes else {"last": len(episode.steps) == 2}

    async with Pool(vault, size=8) as pool:
        episodes = await play_all(pool, policy, [{}] * 24, penalty=-9)
    assert sorted(each.task_index for each in episodes if each.reward < 0) == [3, 11, 19]
    assert {each.attempts for each in episodes} == {1}
    assert Counter(each.outcome for each in episodes)["done"] == 21


async def test_a_reset_that_crashes_is_blamed_as_in_its_own_process():
    async with Pool(VAULT, size=2, pack=True) as pool, pool.sessions(2) as [env, bad]:
        await env.reset()
        with pytest.raises(EnvError) as crash:
            await bad.reset(do="crash")
        assert crash.value.code == "CRASHED"
        assert (await seen_by(env, {}))["steps"] == 1
        await env.reset(do="nothing")  # another trial, which must find no count


async def test_a_crash_as_an_env_closes_fails_no_episode():
    async with Pool(f"{ENVS}:CrashesAsItCloses", size=2, pack=True) as pool:
        episodes = await play_all(pool, lambda episode: {"last": True}, [{}] * 5)
    assert [(each.outcome, each.attempts) for each in episodes] == [("done", 1)] * 5


async def test_a_step_that_gets_its_process_killed_loses_only_its_own_episode():
    def policy(episode):
        return {"do": "kill"} if episode.task_index == 1 else {"last": len(episode.steps) == 2}

    async with Pool(VAULT, size=4, pack=True) as pool:
        episodes = await play_all(pool, policy, [{}] * 4)
    outcomes = {each.task_index: each.outcome for each in episodes}
    assert outcomes == {0: "done", 1: "lost", 2: "done", 3: "done"}


@pytest.mark.parametrize("sharing", [{"same_start": True}, {"tree": rollout.Tree(at=[1])}])
async def test_a_group_shares_its_hidden_start(sharing):
    def policy(episode):
        return TELL | {"last": True} if len(episode.steps) == 2 else {}

    async with Pool(VAULT, size=4, pack=True) as pool:
        episodes = await play_all(pool, policy, [{}] * 3, group_size=2, **sharing)
    told = Counter((e.task_index, str(e.steps[-1].observation["drawn"])) for e in episodes)
    assert list(told.values()) == [2, 2, 2]
    assert len({drawn for _, drawn in told}) == 3


async def test_a_message_that_is_too_large_fails_only_its_own_session():
    options = {"size": 5, "pack": True, "max_reply_bytes": 2_000_000}
    async with Pool(VAULT, **options) as pool, pool.sessions(5) as envs:
        await pool.gather_resets(envs)
        sizes = [(2**24, 0), (0, 2_000_000), (3_000_000, 1_000_000), (200_000, 200_000), (0, 1)]
        actions = [{"do": "pad", "sent": "x" * sent, "n": n} for sent, n in sizes]
        sending = [env.step(action) for env, action in zip(envs, actions, strict=True)]
        request, reply, *steps = await asyncio.gather(*sending, return_exceptions=True)
        assert isinstance(request, ProtocolError) and "request" in request.message
        assert isinstance(reply, ProtocolError) and "reply" in reply.message
        assert [(s.observation["got"], len(s.observation["pad"])) for s in steps] == sizes[2:]
        assert pool.stats().replays == 0


async def test_a_cancelled_step_leaves_its_neighbour_its_own_reply(vault, log):
    async with Pool(vault, size=2) as pool, pool.sessions(2) as [env, neighbour]:
        await pool.gather_resets([env, neighbour])
        waiting = asyncio.ensure_future(env.step({"do": "wait", "for": "go"}))
        await until(lambda: lines_of(log, "step"))
        behind = asyncio.ensure_future(neighbour.step(TELL))
        waiting.cancel()
        await asyncio.wait([waiting])
        packed_envs.note("go")
        assert (await behind).observation["name"] == first_draws(log)[-1][0]
        await env.reset()
        assert (await seen_by(env, {}))["steps"] == 1
        assert pool.stats().replays == 0


async def test_cancellation_at_any_await_leaves_nothing():
    async def play(pool):
        async with pool.sessions(2) as envs:
            await pool.gather_resets(envs)
            await pool.gather_steps(envs, [{}, {}])

    me = psutil.Process()
    tasks, children, descriptors = asyncio.all_tasks(), set(me.children()), me.num_fds()
    async with Pool(VAULT, size=2, pack=True) as pool:
        for turns in [*range(40), *range(40)]:  # first as the pack opens, and then within it
            playing = asyncio.ensure_future(play(pool))
            for _ in range(turns):
                await asyncio.sleep(0)
            playing.cancel()
            await asyncio.wait([playing])
            if turns == 39:
                await play(pool)
        assert pool.stats().leased == 0
        family = [it for each in set(me.children()) - children for it in each.children(True)]
    await until(lambda: not any(map(is_running, family)))
    assert asyncio.all_tasks() <= tasks and me.num_fds() <= descriptors


async def test_the_envs_of_ended_episodes_are_freed():
    """Each refers to itself, so only the collector can free it."""
    async with Pool(VAULT, size=8, pack=True) as pool, pool.sessions(8) as envs:
        for _ in range(250):
            await pool.gather_resets(envs)
        assert (await seen_by(envs[0], LOOK))["alive"] < 150


async def test_a_server_without_the_proof_is_refused_and_serve_packs_nothing():
    with hosting(VAULT) as host:
        options = {"form": "json", "most": 1, "reuse": False}
        connector = PackConnector(Endpoint(host.url), LinkSettings(), None, **options)
        try:
            with pytest.raises(ConnectFailed, match="another server"):
                await connector.open()
        finally:
            await connector.aclose()
        await until(lambda: not host.workers())
