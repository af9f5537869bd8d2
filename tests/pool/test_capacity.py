"""Full servers and the queue."""

import asyncio

import anyio
import pytest

from rollout import Endpoint, EnvError, Pool, PoolTimeout, RetryPolicy, Timeouts, UsageError
from rollout.testing import FaultRelay
from tests.support.history import active, collect_all, is_genuine, origin, seeds
from tests.support.processes import until
from tests.support.scripted import scripted


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("slots", [3, 1])
async def test_groups_finish_on_a_small_server(openenv_url, slots, reuse):
    url = f"{openenv_url}/slots{slots}"
    async with Pool(url, size=32, reuse=reuse, retry=RetryPolicy(attempts=3)) as pool:
        episodes = await collect_all(pool, seeds(6), group_size=8)
    assert [each.outcome for each in episodes] == ["done"] * 48
    assert all(map(is_genuine, episodes))
    assert pool.stats().refusals > 0
    assert active(url) == 0


async def test_a_session_on_a_one_slot_server_recovers_ahead_of_the_queue(openenv_url):
    async with (
        FaultRelay(f"{openenv_url}/slots1", rate=0.05) as relay,
        Pool(relay.url, size=8) as pool,
    ):
        episodes = await collect_all(pool, seeds(16))
    assert [each.outcome for each in episodes] == ["done"] * 16
    assert pool.stats().replays > 0


async def test_a_batch_that_can_never_fit_fails_with_the_numbers(openenv_url):
    async with Pool(f"{openenv_url}/slots3", size=32) as pool:
        with pytest.raises(UsageError, match=r"batch of 33 .* size is 32"):
            await pool.sessions(33).__aenter__()
        with pytest.raises(PoolTimeout, match=r"batch of 8 can never fit.* allows 3"):
            await pool.sessions(8).__aenter__()
        async with pool.sessions(3) as envs:
            assert len(envs) == 3
    async with Pool(Endpoint(openenv_url, max_sessions=2), size=32) as pool:
        with pytest.raises(UsageError, match=r"batch of 3 .* adds up to 2"):
            await pool.sessions(3).__aenter__()


async def test_a_rival_spends_acquire_and_its_slot_is_taken_up_later(openenv_url):
    url = f"{openenv_url}/slots1"
    async with Pool(
        url, size=1, timeouts=Timeouts(acquire=2), retry=RetryPolicy(attempts=2)
    ) as pool:
        async with Pool(url, size=1) as rival, rival.session():
            with pytest.raises(PoolTimeout, match=r"waited 2 s .*we hold 0, the server allows 1"):
                await pool.session().__aenter__()
        async with pool.session() as env:
            assert (await env.reset(seed=1)).observation["chain"] == origin(1)


async def test_collection_outwaits_acquire_behind_its_own_episodes(openenv_url):
    async def slow(episode):
        return {"sleep": 0.5}

    async with Pool(f"{openenv_url}/slots1", size=6, timeouts=Timeouts(acquire=1.5)) as pool:
        episodes = await collect_all(pool, seeds(6), slow, max_steps=1)
    assert [each.outcome for each in episodes] == ["truncated"] * 6


async def test_two_batches_never_hold_half_each(openenv_url):
    async def batches(pool):
        for _ in range(3):
            async with pool.sessions(4) as envs:
                assert len(await pool.gather_resets(envs)) == 4

    async with Pool(f"{openenv_url}/slots5", size=16) as pool:
        await asyncio.gather(batches(pool), batches(pool))


async def test_two_pools_never_hold_half_each(openenv_url):
    async def half_and_then_all(pool):
        async with pool:
            async with pool.sessions(4):
                await halves.wait()
            async with pool.sessions(8) as envs:
                return len(envs)

    halves = asyncio.Barrier(2)
    pools = [Pool(f"{openenv_url}/slots8", size=8, timeouts=Timeouts(acquire=90)) for _ in "ab"]
    assert await asyncio.gather(*map(half_and_then_all, pools)) == [8, 8]


async def test_waiters_are_served_in_order_and_a_batch_is_not_overtaken():
    served = []

    async def lease(name, count):
        async with pool.sessions(count):
            served.append(name)

    async with (
        Pool("builtin:wait", size=2) as pool,
        anyio.create_task_group() as group,
        pool.session(),
    ):
        for position, count in enumerate([2, 1, 1, 2, 1]):
            group.start_soon(lease, position, count)
            await until(lambda: pool.stats().waiting == position + 1)  # noqa: B023
    assert served == [0, 1, 2, 3, 4]


async def test_load_is_spread_and_max_sessions_is_kept():
    async with scripted() as a, scripted() as b, scripted() as c:
        async with Pool([a.url, b.url, Endpoint(c.url, max_sessions=2)], size=12) as pool:
            await collect_all(pool, seeds(60), lambda episode: {}, max_steps=2)
            async with pool.sessions(12):
                assert [len(each.sockets) for each in (a, b, c)] == [5, 5, 2]
        assert c.most_open == 2


async def test_handshakes_are_bounded():
    now = most = 0

    async def slow_handshake(connection, request):
        nonlocal now, most
        now += 1
        most = max(most, now)
        await anyio.sleep(0.05)
        now -= 1

    async with (
        scripted(process_request=slow_handshake) as server,
        Pool(server.url, size=20, max_handshakes=3) as pool,
        pool.sessions(20),
    ):
        assert 1 < most <= 3


@pytest.mark.parametrize(("reuse", "sockets"), [(True, 1), (False, 5)])
async def test_sockets_are_reused_unless_that_is_off(reuse, sockets):
    async with scripted() as server, Pool(server.url, size=1, reuse=reuse) as pool:
        await collect_all(pool, seeds(5), lambda episode: {}, max_steps=1)
    assert (server.accepted, server.most_open) == (sockets, 1)


async def test_an_unused_socket_gives_up_its_slot():
    async with scripted() as server, Pool(server.url, size=1, timeouts=Timeouts(idle=0.1)) as pool:
        async with pool.session():
            assert len(server.sockets) == 1
        await until(lambda: not server.sockets)


async def test_an_env_that_cannot_be_built_is_an_error_unless_another_endpoint_works(openenv_url):
    async with Pool(f"{openenv_url}/broken", size=1) as pool:
        with pytest.raises(EnvError) as caught:
            await pool.session().__aenter__()
    assert caught.value.code == "FACTORY_ERROR"
    async with Pool([f"{openenv_url}/broken", openenv_url], size=4) as pool:
        assert [each.outcome for each in await collect_all(pool, seeds(8))] == ["done"] * 8


async def test_a_waiting_batch_does_not_take_the_slots_of_dropped_links(openenv_url):
    async def second():
        async with pool.sessions(3):
            return pool.stats().steps

    async with FaultRelay(f"{openenv_url}/slots3") as relay, Pool(relay.url, size=6) as pool:
        async with pool.sessions(3) as envs:
            await pool.gather_resets(envs, seeds(3))
            waiting = asyncio.create_task(second())
            await until(lambda: pool.stats().refusals)
            relay.cut()
            await until(lambda: pool.stats().open == 0)
            await until(lambda: active(f"{openenv_url}/slots3") == pool.stats().open == 3)
            await pool.gather_steps(envs, [{}] * 3)
        assert await waiting == 3
