"""Real servers that are killed."""

import signal

import anyio
import pytest

from rollout import EpisodeLost, Pool, RetryPolicy
from tests.support.history import APP, active, collect_all, is_genuine, policy, seeds
from tests.support.processes import Server, until


async def slow_policy(episode):
    return {**await policy(episode), "sleep": 0.005}


@pytest.fixture(scope="module")
def spare():
    with Server(APP) as server:
        yield server


@pytest.fixture
def server(spare):
    return spare if spare.process.poll() is None else spare.start()


async def collect_during(pool, disturbance):
    """Sessions move nearly in step, so a kill could find them all between two episodes. To rule
    that out, 17 of the 32 wait in mid-episode, which is one at least on each of two servers."""
    waiting, disturbed = [], anyio.Event()

    async def pausing(episode):
        if 32 <= episode.task["seed"] < 49 and len(episode.steps) == 5:
            waiting.append(episode)
            await disturbed.wait()
        return await slow_policy(episode)

    async def disturb():
        await until(lambda: len(waiting) == 17 and pool.stats().steps > 300)
        await disturbance()
        disturbed.set()

    async with anyio.create_task_group() as group:
        group.start_soon(disturb)
        episodes = await collect_all(pool, seeds(200), pausing)
    assert sorted(each.task["seed"] for each in episodes) == list(range(200))
    assert all(each.outcome == "done" and len(each.steps) == 10 for each in episodes)
    assert all(map(is_genuine, episodes))
    assert pool.stats().replays > 0


@pytest.mark.parametrize(
    ("how", "outage"),
    [
        pytest.param(signal.SIGKILL, 30, marks=pytest.mark.slow),
        (signal.SIGKILL, 1),
        (signal.SIGTERM, 0),
    ],
)
async def test_every_episode_arrives_once_across_a_restart(server, how, outage):
    async def restart():
        await anyio.to_thread.run_sync(server.stop, how)
        await anyio.sleep(outage)  # the length of outage that the default policy must outlast
        await anyio.to_thread.run_sync(server.start)

    async with Pool(server.url, size=32) as pool:
        await collect_during(pool, restart)


async def test_the_other_endpoint_carries_the_run_and_the_dead_one_is_used_again(
    server, openenv_url
):
    async def kill():
        assert active(server.url) == 16
        server.stop()

    async with Pool([server.url, openenv_url], size=32) as pool:
        await collect_during(pool, kill)
        await anyio.to_thread.run_sync(server.start)
        with anyio.fail_after(60):
            while active(server.url) < 15:
                await collect_all(pool, seeds(64), slow_policy)


async def test_an_action_that_kills_servers_is_not_carried_round_them_all(server):
    with Server(APP) as second, Server(APP) as third:
        servers = [server, second, third]
        pool = Pool([each.url for each in servers], size=1, retry=RetryPolicy(deadline=20))
        async with pool, pool.session() as env:
            await env.reset(seed=1)
            with pytest.raises(EpisodeLost, match="crashing the env") as caught:
                await env.step({"end": "server"})
            assert not caught.value.restartable
            assert (await env.reset(seed=1)).observation["turn"] == 0
        assert sorted(each.process.poll() is None for each in servers) == [False, False, True]
