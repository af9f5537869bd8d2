import asyncio
import threading

import anyio
import pytest

from rollout import EndEpisode, Episode, Pool, UsageError, batched, collect
from tests.support.processes import until


def ask_all(policy, count):
    return asyncio.gather(*(policy(Episode({}, i)) for i in range(count)), return_exceptions=True)


async def test_full_batches_leave_at_once_and_answers_reach_their_askers():
    sizes, threads = [], set()

    def model(episodes):
        sizes.append(len(episodes))
        threads.add(threading.current_thread())
        return [each.task_index for each in episodes]

    assert await ask_all(batched(model, max_batch=4, max_wait=3600), 12) == list(range(12))
    assert sizes == [4, 4, 4]
    assert threading.current_thread() not in threads


async def test_a_slow_env_holds_nobody_up():
    sizes = []

    async def model(episodes):
        sizes.append(len(episodes))
        return [{"wait_seconds": each.task["wait"]} for each in episodes]

    tasks = [{"steps": 3, "wait": 3600}] + [{"steps": 3, "wait": 0}] * 7
    policy = batched(model, max_batch=8, max_wait=0.05)
    async with Pool("builtin:wait", size=8) as pool, collect(pool, policy, tasks) as groups:
        quick = [await anext(groups) for _ in range(7)]
    assert [len(group.episodes[0].steps) for group in quick] == [3] * 7
    assert max(sizes) > 1


async def test_one_episode_can_be_ended_alone():
    end = EndEpisode()
    assert await ask_all(batched(lambda episodes: ["go", end], max_batch=2), 2) == ["go", end]


@pytest.mark.parametrize(
    ("model", "error"),
    [
        (lambda episodes: 1 / 0, ZeroDivisionError),
        (lambda episodes: [1], UsageError),
        (lambda episodes: {"a": 1, "b": 2}, UsageError),
    ],
)
async def test_a_models_failure_reaches_its_whole_batch(model, error):
    answers = await ask_all(batched(model, max_batch=2, max_wait=3600), 2)
    assert list(map(type, answers)) == [error] * 2


async def test_cancelling_one_asker_spares_the_rest_and_the_last_leaves_no_task():
    entered, release = asyncio.Event(), asyncio.Event()

    async def model(episodes):
        entered.set()
        await release.wait()
        release.clear()
        return ["go"] * len(episodes)

    before, policy = asyncio.all_tasks(), batched(model, max_batch=2, max_wait=3600)
    first, second, *rest = (asyncio.create_task(policy(Episode({}))) for _ in range(5))
    await entered.wait()
    first.cancel()
    release.set()
    assert await second == "go"
    for each in rest:
        each.cancel()
    await until(lambda: asyncio.all_tasks() <= before)


def test_it_can_be_used_on_one_loop_after_another():
    policy = batched(lambda episodes: ["go"] * len(episodes))
    assert [asyncio.run(policy(Episode({}))) for _ in range(2)] == ["go", "go"]


async def test_cancelled_calls_wait_on_no_thread_and_never_reach_the_model():
    seen, release = [], threading.Event()

    def model(episodes):
        seen.extend(each.task_index for each in episodes)
        release.wait(60)
        return ["go"] * len(episodes)

    policy, threads = batched(model, max_batch=1), set()
    for index in range(6):
        asking = asyncio.create_task(policy(Episode({}, index)))
        await until(lambda: seen)
        await anyio.wait_all_tasks_blocked()
        threads = threads or set(threading.enumerate())
        asking.cancel()
        await asyncio.wait([asking])
    piled_up = set(threading.enumerate()) - threads
    release.set()
    assert await policy(Episode({}, 6)) == "go"
    assert (seen, piled_up) == ([0, 6], set())
