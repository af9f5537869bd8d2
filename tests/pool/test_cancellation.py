"""Random cancellation and faults leak nothing and deadlock nobody."""

import asyncio
import random

import anyio
import psutil
import pytest

from rollout import EpisodeLost, Pool, RetryPolicy, StepResult, Timeouts
from rollout.testing import FaultRelay
from tests.support.history import active, advance, collect_all, origin, seeds
from tests.support.processes import until


def sockets():
    return {(each.laddr, each.raddr) for each in psutil.Process().net_connections()}


async def after_turns(turns):
    for _ in range(turns):
        await asyncio.sleep(0)


async def play(pool, count, wrong):
    async with pool.sessions(count) as envs:
        results, chain = await pool.gather_resets(envs, [{"seed": 1}] * count), origin(1)
        for add in range(4):
            for result in results:
                genuine = isinstance(result, StepResult) and result.observation["chain"] == chain
                if not genuine and not isinstance(result, EpisodeLost):
                    wrong.append(result)
            envs = [
                env for env, got in zip(envs, results, strict=True) if isinstance(got, StepResult)
            ]
            results, chain = (
                await pool.gather_steps(envs, [{"add": add}] * len(envs)),
                advance(chain, add),
            )


async def worker(pool, draw, wrong):
    for _ in range(8):
        work = play(pool, draw.randint(1, 3), wrong)
        if draw.random() < 0.4:
            with anyio.move_on_after(draw.expovariate(20)):
                await work
            continue
        task = asyncio.create_task(work)
        if draw.random() < 0.7:
            await anyio.sleep(draw.choice([0, draw.expovariate(30)]))
            await after_turns(draw.randrange(6))
            task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or task.result() is None


@pytest.mark.parametrize("seed", range(16))
async def test_random_cancellation_and_faults(openenv_url, seed):
    draw, wrong = random.Random(seed), []
    url, size = f"{openenv_url}/slots5", draw.choice([3, 4, 8])
    tasks_before, sockets_before = asyncio.all_tasks(), sockets()
    relay = FaultRelay(url, rate=0.05, seed=seed, close_code=draw.choice([None, 1011]))
    options = {"reuse": draw.random() < 0.7, "resume": draw.choice(["replay", "off", "attach"])}
    if options["resume"] == "attach":  # a cut reply to a creation strands a session on the server
        relay.faults = ["before", "idle"]
    quick = {"retry": RetryPolicy(backoff=0.005), "timeouts": Timeouts(acquire=60)}
    async with relay, Pool(relay.url, size=size, **options, **quick) as pool:
        await asyncio.gather(*(worker(pool, random.Random(draw.random()), wrong) for _ in range(5)))
        assert (pool.stats().leased, pool.stats().waiting) == (0, 0)
        async with pool.sessions(min(size, 5)):  # every slot can still be had
            assert pool.stats().open <= size
    assert wrong == []
    assert asyncio.all_tasks() <= tasks_before
    await until(lambda: sockets() <= sockets_before and active(url) == 0, timeout=20)


@pytest.mark.parametrize("again", [False, True], ids=["once", "at every turn"])
async def test_cancelling_a_whole_pool_at_any_point(openenv_url, again):
    async def use():
        async with Pool(url, size=4) as pool:
            await collect_all(pool, seeds(2), max_steps=1)

    url = f"{openenv_url}/slots3"
    tasks_before, sockets_before = asyncio.all_tasks(), sockets()
    for turns in [*range(20), *(int(1.4**power) for power in range(9, 26))]:
        task = asyncio.create_task(use())
        await after_turns(turns)
        while task.cancel() and again:
            await after_turns(1)
        await asyncio.wait([task])
        assert task.cancelled() or task.result() is None
        assert asyncio.all_tasks() <= tasks_before
        assert sockets() <= sockets_before
    await until(lambda: active(url) == 0)


@pytest.mark.parametrize("turns", range(3))
async def test_a_lease_granted_as_its_waiter_is_cancelled_goes_to_the_next(turns):
    async def lease():
        async with pool.session():
            return "served"

    async with Pool("builtin:wait", size=1) as pool:
        async with pool.session():
            first, second = asyncio.create_task(lease()), asyncio.create_task(lease())
            await until(lambda: pool.stats().waiting == 2)
        await after_turns(turns)
        first.cancel()
        assert await second == "served"
        assert (pool.stats().leased, pool.stats().open) == (0, 1)
