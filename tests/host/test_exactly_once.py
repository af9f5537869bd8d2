"""A session on the host outlives its socket, and no step runs twice."""

import json
from collections import Counter

import anyio
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

import rollout
from rollout import EnvError, EpisodeLost, Pool, StepTimeout, Timeouts
from rollout.testing import FaultRelay
from tests.support import hosted_envs
from tests.support.hosts import DICE, hosting, lines_of
from tests.support.processes import until

RESET, STEP = '{"type":"reset"}', '{"type":"step","data":{}}'


def socket_at(url, **headers):
    named = {f"rollout-{name}": value for name, value in headers.items()}
    return connect(f"ws{url[4:]}/ws", additional_headers=named, proxy=None)


async def ask(socket, frame):
    await socket.send(frame)
    return json.loads(await socket.recv())


async def test_cuts_lose_nothing_and_leave_the_true_mean(host, log):
    async with (
        FaultRelay(host.url, rate=0.05) as relay,
        Pool(relay.url, size=16) as pool,
        rollout.collect(pool, hosted_envs.race, [{}] * 150) as groups,
    ):
        episodes = [group.episodes[0] async for group in groups]
    assert relay.injected.total() > 40
    assert {(each.outcome, each.attempts) for each in episodes} == {("done", 1)}
    assert (pool.stats().lost, pool.stats().replays) == (0, 0)
    kept = [
        f"step {s.observation['secret']} {s.observation['steps']}"
        for e in episodes
        for s in e.steps
    ]
    assert Counter(lines_of(log, "step")) == Counter(set(kept))
    drawn = [int(line.split()[1]) % 2 for line in lines_of(log, "reset")]
    assert sorted(each.steps[-1].reward for each in episodes) == sorted(drawn)
    await until(lambda: not host.workers())


@pytest.mark.parametrize("fault", ["before", "after", "idle", "blackhole"])
async def test_each_kind_of_cut_at_each_kind_of_request(host, log, fault):
    async with (
        FaultRelay(host.url) as relay,
        Pool(relay.url, size=1, timeouts=Timeouts(keepalive=0.4)) as pool,
        pool.session() as env,
    ):
        await env.reset()
        relay.plan(fault, fault)
        await env.reset()
        relay.plan(fault)
        assert len((await env.step({"do": "pad", "n": 300_000})).observation["pad"]) == 300_000
        relay.plan(fault)
        assert await env.state() == {"steps": 1}
        assert (await env.step({})).observation["steps"] == 2
    assert (len(lines_of(log, "reset")), len(lines_of(log, "step"))) == (2, 2)


async def test_a_cut_during_a_slow_step_waits_for_its_reply(host, log):
    async with (
        FaultRelay(host.url) as relay,
        Pool(relay.url, size=1) as pool,
        pool.session() as env,
    ):
        await env.reset()

        async def cut():
            await until(lambda: lines_of(log, "step"))
            relay.cut()

        async with anyio.create_task_group() as group:
            group.start_soon(cut)
            assert (await env.step({"do": "sleep", "n": 0.5})).observation["steps"] == 1
    assert len(lines_of(log, "step")) == 1


@pytest.mark.parametrize(
    ("action", "error"), [({"do": "segfault"}, EnvError), ({"do": "sleep", "n": 60}, StepTimeout)]
)
async def test_a_cut_does_not_hide_what_ended_a_session(host, log, action, error):
    async with (
        FaultRelay(host.url) as relay,
        Pool(relay.url, size=1, timeouts=Timeouts(step=1)) as pool,
        pool.session() as env,
    ):
        await env.reset()
        relay.plan("after")
        with pytest.raises(error):
            await env.step(action)
    assert len(lines_of(log, "step")) == 1


async def test_a_policy_may_think_for_longer_than_the_grace():
    with hosting(DICE, "--grace", 1.5) as host:
        async with (
            FaultRelay(host.url) as relay,
            Pool(relay.url, size=1) as pool,
            pool.session() as env,
        ):
            await env.reset()
            relay.cut()
            await anyio.sleep(2.5)
            assert (await env.step({})).observation["steps"] == 1


@pytest.mark.parametrize("how", ["cut", "silent", "in a step"])
async def test_an_abandoned_session_frees_its_slot(how, log):
    with hosting(DICE, "--grace", 0.5, "--max-sessions", 1) as host:
        async with FaultRelay(host.url) as relay, socket_at(relay.url, keep="1") as socket:
            await ask(socket, RESET)
            if how == "in a step":
                await socket.send('{"type":"step","data":{"do":"sleep","n":600}}')
                await until(lambda: lines_of(log, "step"))
            relay.blackhole() if how == "silent" else relay.cut()
            async with Pool(host.url, size=1) as pool, pool.session() as env:
                await env.reset()
            socket.transport.abort()


@pytest.mark.parametrize("resume", ["off", "replay"])
async def test_an_explicit_resume_never_asks_for_it(host, resume):
    async with (
        FaultRelay(host.url) as relay,
        Pool(relay.url, size=1, resume=resume) as pool,
        pool.session() as env,
    ):
        await env.reset()
        relay.plan("after")
        with pytest.raises(EpisodeLost):
            await env.step({})
    await until(lambda: not host.workers())


async def test_attach_works_here_too(host):
    async with (
        FaultRelay(host.url) as relay,
        Pool(relay.url, size=1, resume="attach") as pool,
        pool.session() as env,
    ):
        await env.reset()
        relay.cut()
        await until(lambda: not pool.stats().open)
        assert (await env.step({})).observation["steps"] == 1
    await until(lambda: not host.workers())


async def test_only_a_kept_session_can_be_had_and_only_by_its_name(host):
    async with socket_at(host.url) as plain, socket_at(host.url, keep="1") as kept:
        name = kept.response.headers["rollout-session"]
        assert len(name) >= 32 and "rollout-session" not in plain.response.headers
        await ask(kept, RESET)
        first = await ask(kept, STEP)
        with pytest.raises(InvalidStatus, match="410"):
            await socket_at(host.url, session=name[:-1], replies="1")
        async with socket_at(host.url, session=name, replies="1") as again:
            assert await ask(again, STEP) == first
            assert (await ask(again, STEP))["data"]["observation"]["steps"] == 2


async def test_a_client_that_is_out_of_step_is_never_given_anothers_reply(host, log):
    async with socket_at(host.url, keep="1") as kept:
        await ask(kept, RESET)
        name = kept.response.headers["rollout-session"]
        async with socket_at(host.url, session=name, replies="0") as again:
            await again.send(STEP)
            assert [frame async for frame in again] == []
    assert not lines_of(log, "step")
