"""A pause waits for the calls that are in the model, and not for those queued behind them."""

import asyncio
import threading
from contextlib import AsyncExitStack, nullcontext

import pytest

from rollout import Feeder, Harness, ModelPolicy, Pool, RolloutError, UsageError, batched, collect
from rollout.episodes import pausing
from tests.support.chat_server import chat_server, halving
from tests.support.harness_play import ask_async, halve, harnessed
from tests.support.processes import until


@pytest.mark.parametrize("way", ["served", "batched", "wrapped"])
async def test_queued_calls_sit_out_a_pause_and_get_the_new_version(way):
    calls, free = [], asyncio.Event()

    async def answer(body):
        calls.append(feeder.version)
        await free.wait()
        return "sky"

    async def model(episodes):
        return [{"word": await answer(None)} for _ in episodes]

    async with AsyncExitStack() as stack:
        pool = await stack.enter_async_context(Pool("builtin:cue", size=8))
        server = await stack.enter_async_context(chat_server(answer))
        policy = served = ModelPolicy("m", base_url=server.url, concurrency=1, adapter=pool.adapter)
        if way == "batched":
            policy = batched(model, max_batch=1)
        elif (
            way == "wrapped"
        ):  # had its holder sat out, the others would wait for the lock for ever
            lock = asyncio.Semaphore(4)
            await stack.enter_async_context(served)

            async def policy(episode):
                async with lock:
                    return await served(episode)

        tasks = [{"seed": seed} for seed in range(8)]
        feeder = await stack.enter_async_context(Feeder(pool, policy, tasks, max_steps=1))
        taking = asyncio.create_task(feeder.take(8))
        inside = 1 if way == "served" else 8  # its queue is outside the gate
        await until(
            lambda: calls and pool.stats().resets == 8 and len(feeder._gate._inside) == inside
        )
        paused = asyncio.create_task(feeder.pause())
        await asyncio.sleep(0)
        free.set()
        await paused
        before = len(calls)
        feeder.resume()
        episodes = [group.episodes[0] for group in await taking]
    assert before == (8 if way == "wrapped" else 1)
    assert sorted(each.steps[0].decision.policy_version for each in episodes) == calls
    assert all(
        t.policy_version == e.steps[0].decision.policy_version for e in episodes for t in e.turns
    )


@pytest.mark.parametrize("way", ["plain", "batched"])
async def test_an_update_never_begins_while_a_timed_out_call_runs(way, monkeypatch):
    free, inside = threading.Event(), []

    def slow(episode):
        inside.append(episode)
        free.wait(60)
        inside.pop()
        return {"word": "sky"}

    policy = slow if way == "plain" else batched(lambda episodes: list(map(slow, episodes)))
    async with (
        Pool("builtin:cue", size=1) as pool,
        Feeder(pool, policy, [{"seed": 0}], policy_timeout=0.5) as feeder,
    ):
        try:
            with pytest.warns(UserWarning, match="no action within"):
                [group] = await feeder.take(1)
            assert group.episodes[0].outcome == "policy_error"
            await until(lambda: inside)
            with monkeypatch.context() as patch:
                patch.setattr(pausing, "_MAX_WAIT", 0.01)
                with pytest.raises(RolloutError, match="still running"):
                    async with feeder.updating():
                        pytest.fail("the update began")
            assert feeder.version == 0
            asyncio.get_running_loop().call_later(0.05, free.set)
            async with feeder.updating():
                assert not inside
            assert feeder.version == 1
        finally:
            free.set()


@pytest.mark.parametrize("is_async", [False, True])
async def test_abort_is_repeated_until_no_call_is_in_the_model(is_async, monkeypatch):
    monkeypatch.setattr(pausing, "_FIRST_ABORT_INTERVAL", 0.001)
    aborts, entered = [], asyncio.Event()

    async def policy(episode):
        entered.set()
        await until(lambda: len(aborts) >= 2)  # its request came too late for the first
        return {"word": "sky"}

    def abort():
        aborts.append(feeder._gate.is_open)

    async def abort_async():
        abort()

    async with Pool("builtin:cue", size=1) as pool, Feeder(pool, policy, [{"seed": 0}]) as feeder:
        taking = asyncio.create_task(feeder.take(1))
        await entered.wait()
        with pytest.raises(ZeroDivisionError):
            async with feeder.updating(abort=lambda: 1 / 0):
                pytest.fail("the update began")
        async with feeder.updating(abort=abort_async if is_async else abort):
            assert aborts[:2] == [False, False]
        [group] = await taking
    assert [step.decision.policy_version for step in group.episodes[0].steps][:2] == [0, 1]


@pytest.mark.parametrize("way", ["plain", "wrapped", "locked"])
async def test_a_pause_waits_for_a_harnesss_model_calls_and_not_for_its_agents(way):
    served, reply, think = [], asyncio.Event(), asyncio.Event()
    lock, is_updating = asyncio.Lock() if way == "locked" else nullcontext(), False

    async def answer(body):
        served.append((feeder.version, is_updating))
        await reply.wait()
        return "so"

    async def agent(context):
        await asyncio.gather(ask_async(context), ask_async(context))
        if way != "locked":  # there a pause must wait for whoever holds the lock
            await think.wait()
        await asyncio.gather(ask_async(context), ask_async(context))
        await context.step(halve(context))
        await ask_async(context)  # after the last step

    async def wrapper(episode):
        async with lock:
            return await harness(episode)

    async with AsyncExitStack() as stack:
        pool, harness, _ = await stack.enter_async_context(harnessed(agent, answer))
        if way != "plain":
            harness = Harness(agent, "m", base_url=harness.base_url, adapter=pool.adapter)
            await stack.enter_async_context(harness)
        policy, tasks = harness if way == "plain" else wrapper, [{"seed": 1}, {"seed": 2}]
        feeder = await stack.enter_async_context(Feeder(pool, policy, tasks, max_steps=1))
        taking = asyncio.create_task(feeder.take(2))
        await until(lambda: len(served) == (2 if way == "locked" else 4))
        await until(lambda: way != "locked" or feeder._gate._in_user_code)
        paused = asyncio.create_task(feeder.pause())
        await asyncio.sleep(0)
        assert not paused.done()
        reply.set()
        await paused
        is_updating = True
        think.set()
        await until(lambda: feeder._gate._held.total() >= (2 if way == "locked" else 4))
        assert pool.context.episodes_moving == 0 or way == "locked"
        is_updating = False
        feeder.resume()
        episodes = [group.episodes[0] for group in await taking]
        assert pool.context.episodes_moving == 0
    assert not any(during for _, during in served)
    versions = [[turn.policy_version for turn in each.turns] for each in episodes]
    assert sorted(versions[0] + versions[1]) == [version for version, _ in served]
    assert versions == [[0, 0, 1, 1, 1]] * 2 or way == "locked"
    assert way == "locked" or all(each.clock.seconds["pause"] > 0 for each in episodes)


async def test_a_harness_plays_groups_for_collect_and_a_feeder():
    async def agent(context):
        while not context.done:
            await ask_async(context)
            await context.step(halve(context))

    async with harnessed(agent) as (pool, harness, server):
        async with collect(pool, harness, [{"seed": 1}], group_size=2) as groups:
            taken = [group async for group in groups]
        tasks = [{"seed": seed} for seed in range(3)]
        async with Feeder(pool, harness, tasks, group_size=2, stale_turns="mask") as feeder:
            while groups := await feeder.take(1):
                taken += groups
                for turn in (it for each in groups[0].episodes for it in each.turns):
                    assert turn.stale == (turn.policy_version < feeder.version - 1)
                async with feeder.updating():
                    pass
    episodes = [each for group in taken for each in group.episodes]
    assert [each.outcome for each in episodes] == ["done"] * 8
    assert sum(len(each.turns) for each in episodes) == len(server.bodies)


async def test_a_collection_stops_at_its_models_max_cost():
    async with Pool("builtin:guess", size=2) as pool, chat_server(halving) as server:
        price = {"input": 1e5, "output": 0}  # a dollar for each request
        policy = ModelPolicy("m", base_url=server.url, price=price, max_cost=30, max_tokens=8)
        with pytest.raises(UsageError, match="of the \\$30 allowed"):
            async with Feeder(pool, policy, episodes=100, max_steps=2) as feeder:
                await feeder.take(100)
    assert 0 < len(server.bodies) <= 30
