import asyncio
import itertools
import random
import threading
from collections import Counter

import anyio
import pytest

from rollout import Feeder, Pool, SyncFeeder, SyncPool, TooManyFailures, UsageError, batched
from rollout_envs.builtin.cue import ANSWERS
from tests.support.history import active, is_genuine, policy, seeds
from tests.support.processes import until, wait_until


def numbered(count=None, steps=2):
    return ({"n": n, "steps": steps} for n in itertools.islice(itertools.count(), count))


def numbers(groups):
    return sorted(group.task["n"] for group in groups)


def versions(group):
    return {step.decision.policy_version for each in group.episodes for step in each.steps}


async def quick(episode):
    return {}


@pytest.fixture
async def pool():
    async with Pool("builtin:wait", size=32) as pool:
        yield pool
        await until(lambda: pool.stats().leased == 0)


def holding(held):
    """A policy under which task 0 cannot finish while `held` has something in it."""

    async def play(episode):
        if episode.task["n"] == 0 and held:
            return {"wait_seconds": 3600}
        return {}

    return play


async def test_take_returns_finished_groups_while_a_slow_one_goes_on(pool):
    async with Feeder(pool, holding([True]), numbered(), group_size=2) as feeder:
        groups = await feeder.take(2) + await feeder.take(2)
        assert 0 not in numbers(groups)
        assert [len(group.episodes) for group in groups] == [2] * 4
        assert pool.stats().leased >= 2


@pytest.mark.parametrize("staleness", [0, 1, 3])
@pytest.mark.parametrize("oversample", [0, 2])
async def test_every_task_arrives_once_and_never_too_old(pool, staleness, oversample):
    draw = random.Random(0)

    async def uneven(episode):
        return {"wait_seconds": draw.choice([0, 0, 0, 0.002, 0.03])}

    options = {"group_size": 2, "max_staleness": staleness, "oversample": oversample}
    taken = []
    async with Feeder(pool, uneven, numbered(31), **options) as feeder:
        while groups := await feeder.take(3):
            assert all(feeder.version - min(versions(group)) <= staleness for group in groups)
            taken.append(groups)
            async with feeder.updating():
                pass
    assert list(map(len, taken)) == [3] * 10 + [1]
    assert numbers(itertools.chain(*taken)) == list(range(31))
    assert oversample or feeder.put_back == 0


async def test_oversampling_puts_a_straggler_back_and_then_waits_for_it(pool):
    held = [True]
    async with Feeder(pool, holding(held), numbered(), max_staleness=0, oversample=1) as feeder:
        assert numbers(await feeder.take(2)) == [1, 2]
        async with feeder.updating():
            held.clear()
        assert feeder.put_back == 1
        first, _ = await feeder.take(2)
    assert (first.task["n"], versions(first)) == (0, {1})


@pytest.mark.parametrize(("count", "oversample", "staleness"), [(2, 3, 0), (1, 4, 1), (2, 9, 2)])
async def test_no_task_is_cut_twice(pool, count, oversample, staleness):
    starts = Counter()

    async def slow_first(episode):
        starts[episode.task["n"]] += 1
        if episode.task["n"]:
            return {}
        return {"wait_seconds": 3600 if starts[0] == 1 else 0.05}

    options, taken = {"oversample": oversample, "max_staleness": staleness}, []
    async with Feeder(pool, slow_first, numbered(steps=1), **options) as feeder:
        for _ in range(20):
            taken += await feeder.take(count)
            async with feeder.updating():
                pass
    assert 0 in numbers(taken)
    assert max(starts.values()) == 2


@pytest.mark.parametrize("in_batches", [False, True])
async def test_pause_waits_for_the_thread_of_a_group_that_was_cut(pool, in_batches):
    entered, release = threading.Event(), threading.Event()

    def blocking(episode):
        if episode.task["n"] == 1:
            entered.set()
            release.wait(60)
        return {}

    play = batched(lambda episodes: list(map(blocking, episodes))) if in_batches else blocking
    async with Feeder(pool, play, [{"n": 1, "steps": 1}]) as feeder:
        taking = asyncio.create_task(feeder.take(1))
        await until(entered.is_set)
        feeder.resume(version=5)
        pausing = asyncio.create_task(feeder.pause())
        await anyio.wait_all_tasks_blocked()
        early = pausing.done()
        release.set()
        await pausing
        feeder.resume()
        [group] = await taking
    assert not early
    assert (versions(group), pool.stats().steps) == ({6}, 1)


async def test_groups_drawn_before_the_tasks_raise_are_delivered(pool):
    def tasks():
        yield from numbered(3)
        raise OSError("a shard is missing")

    async with Feeder(pool, quick, tasks()) as feeder:
        assert numbers(await feeder.take(2) + await feeder.take(2)) == [0, 1, 2]
        with pytest.raises(OSError, match="shard"):
            await feeder.take(2)


async def test_it_runs_no_further_ahead_than_the_trainer_can_use(pool):
    tasks = numbered()
    async with Feeder(pool, quick, tasks, max_staleness=2) as feeder:
        await feeder.take(3)
        await until(lambda: pool.stats().steps == 18)
    assert next(tasks)["n"] == 9


async def test_pause_waits_for_the_policy_and_keeps_it_idle(pool):
    inside, release = Counter(), asyncio.Event()

    async def slow_second(episode):
        inside["calls"] += 1
        if episode.task["n"] == 1:
            await release.wait()
        return {}

    async with Feeder(pool, slow_second, numbered(2)) as feeder:
        await feeder.take(1)
        await until(lambda: inside["calls"] == 3)
        pausing = asyncio.create_task(feeder.pause())
        await anyio.wait_all_tasks_blocked()
        assert not pausing.done()
        release.set()
        await pausing
        await until(lambda: pool.stats().steps == 3)
        await anyio.wait_all_tasks_blocked()
        assert inside["calls"] == 3
        with pytest.raises(UsageError, match="paused"):
            await feeder.take(1)
        feeder.resume()
        [group] = await feeder.take(1)
    assert [step.decision.policy_version for step in group.episodes[0].steps] == [0, 1]


async def test_a_jump_in_version_replays_what_it_made_stale(pool):
    async with Feeder(pool, quick, numbered(4), version=10) as feeder:
        first = await feeder.take(2)
        feeder.resume(version=15)
        second = await feeder.take(2)
        with pytest.raises(UsageError, match="count upwards"):
            feeder.resume(version=3)
    assert numbers(first + second) == [0, 1, 2, 3]
    assert [versions(group) for group in second] == [{15}, {15}]


async def test_a_take_that_is_cancelled_loses_nothing(pool):
    release = asyncio.Event()

    async def waiting(episode):
        await release.wait()
        return {}

    async with Feeder(pool, waiting, numbered(3)) as feeder:
        with anyio.move_on_after(0.01):
            await feeder.take(3)
        release.set()
        assert numbers(await feeder.take(3)) == [0, 1, 2]
    with pytest.raises(UsageError, match="closed"):
        await feeder.take(1)


async def test_dropped_groups_are_replaced():
    async def varied_if_odd(episode):
        right = episode.task["n"] % 2 and episode.sample
        return {"word": ANSWERS[episode.observation["cue"]] if right else "no"}

    options = {"group_size": 2, "drop_uniform": True, "max_staleness": 0}
    async with Pool("builtin:cue", size=4) as pool:  # noqa: SIM117
        async with Feeder(pool, varied_if_odd, numbered(), **options) as feeder:
            assert numbers(await feeder.take(3)) == [1, 3, 5]


@pytest.mark.parametrize(
    ("play", "tasks", "error"),
    [
        (lambda episode: 1 / 0, numbered(), TooManyFailures),
        (quick, [7], UsageError),
        (quick, (1 / 0 for _ in "x"), ZeroDivisionError),
    ],
)
async def test_failures_reach_the_trainer(pool, play, tasks, error):
    async with Feeder(pool, play, tasks) as feeder:
        with pytest.raises(error):
            await feeder.take(60)


def test_synchronous_code_is_fed_while_it_trains(openenv_url):
    url = f"{openenv_url}/slots37"
    with SyncPool(url, size=8) as pool:
        with SyncFeeder(pool, policy, seeds(9, length=2), group_size=2) as feeder:
            groups = feeder.take(2)
            wait_until(lambda: pool.stats().steps == 16)  # two more, with no call from us
            with feeder.updating():
                assert feeder.version == 0
            groups += feeder.take(2)
            assert feeder.version == 1
        assert pool.stats().leased == 0
    assert all(is_genuine(each) for group in groups for each in group.episodes)
    wait_until(lambda: active(url) == 0)
