"""A pause waits for the calls that are in the model, and not for those queued behind them."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from rollout import Feeder, ModelPolicy, Pool, batched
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
        await until(lambda: calls and pool.stats().resets == 8 and len(feeder._gate._inside) == 8)
        pausing = asyncio.create_task(feeder.pause())
        await asyncio.sleep(0)
        free.set()
        await pausing
        before = len(calls)
        feeder.resume()
        episodes = [group.episodes[0] for group in await taking]
    assert before == (8 if way == "wrapped" else 1)
    assert sorted(each.steps[0].decision.policy_version for each in episodes) == calls
    assert all(
        t.policy_version == e.steps[0].decision.policy_version for e in episodes for t in e.turns
    )
