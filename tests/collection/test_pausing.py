"""A pause waits for the calls that are in the model, and not for those queued behind them."""

import asyncio
import threading
from contextlib import AsyncExitStack

import pytest

from rollout import Feeder, ModelPolicy, Pool, RolloutError, batched
from rollout.episodes import pausing
from tests.support.chat_server import chat_server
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
        gate = feeder._gate
        await until(lambda: calls and len(gate._inside) + len(gate._outside) == 8)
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
