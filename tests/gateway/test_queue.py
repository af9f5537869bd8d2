"""Waiting for a slot, giving one up, and hanging up."""

import asyncio
import json

import pytest

from rollout import Timeouts
from rollout.testing import FaultRelay
from tests.support.gateways import ask, gateway, send, socket_to, stock_verdicts
from tests.support.processes import until


async def test_more_clients_than_slots_are_queued_and_spread(openenv_url):
    async with (
        FaultRelay(f"{openenv_url}/slots1") as one,
        FaultRelay(f"{openenv_url}/slots3") as other,
        gateway([one.url, other.url]) as (url, pool),
    ):
        assert await stock_verdicts(url, 24, at_once=12) == {"right": 24}
    assert min(one.requests, other.requests) > 11
    assert pool.stats().refusals


@pytest.mark.parametrize("leave", ["close frame", "close", "abort"])
async def test_a_client_that_leaves_frees_its_place_and_its_slot(openenv_url, leave):
    async def hang_up(socket):
        if leave == "close frame":
            await socket.send('{"type":"close"}')
        socket.transport.abort() if leave == "abort" else await socket.close()

    async with (
        gateway(openenv_url, size=1) as (url, pool),
        socket_to(url) as first,
        socket_to(url) as second,
    ):
        await ask(first, "reset")
        await send(first, "step", sleep=100)
        await send(second, "reset")
        await until(lambda: pool.stats().waiting)
        await asyncio.wait_for(await second.ping(), 30)
        await hang_up(second)
        await until(lambda: not pool.stats().waiting)
        await hang_up(first)
        await until(lambda: not (pool.stats().leased or pool.stats().open))


@pytest.mark.parametrize("full", ["pool", "server"])
async def test_idle_clients_give_way_and_keep_their_last_state(openenv_url, full):
    target, size = (openenv_url, 1) if full == "pool" else (f"{openenv_url}/slots1", 8)
    async with (
        gateway(target, size=size) as (url, _),
        socket_to(url) as unstarted,
        socket_to(url) as finished,
        socket_to(url) as late,
    ):
        await ask(unstarted, "state")
        await ask(finished, "reset", length=1)
        await ask(finished, "step")
        state = await ask(finished, "state")
        fresh = await ask(late, "state")
        assert (fresh["step_count"], fresh["episode_id"] != state["episode_id"]) == (0, True)
        assert await ask(finished, "state") == state
        assert (await ask(finished, "mcp", method="tools/call"))["code"] == "EPISODE_LOST"
        assert (await ask(finished, "reset", length=1))["observation"]["turn"] == 0


@pytest.mark.parametrize(("length", "yield_after"), [(2, 0), (1, float("inf"))])
async def test_an_env_in_use_is_not_taken_and_the_wait_has_an_end(openenv_url, length, yield_after):
    options = {"size": 1, "yield_after": yield_after, "timeouts": Timeouts(acquire=0.4)}
    async with (
        gateway(openenv_url, **options) as (url, _),
        socket_to(url) as first,
        socket_to(url) as second,
    ):
        while "code" in await ask(first, "reset", length=length):  # a busy machine dials slowly
            pass
        await ask(first, "step")
        assert (await ask(second, "reset"))["code"] == "CAPACITY_REACHED"


async def test_a_client_that_asks_again_after_its_own_timeout_is_cut_off(openenv_url, monkeypatch):
    """Older stock clients keep the socket, and would pair every reply with the wrong request."""
    monkeypatch.setattr("rollout.gateway.server._PIPELINING", 0)
    async with (
        gateway(openenv_url, size=1) as (url, pool),
        socket_to(url) as first,
        socket_to(url) as second,
    ):
        await ask(first, "reset")
        await send(second, "reset")
        await until(lambda: pool.stats().waiting)
        await send(second, "reset")
        assert [json.loads(each)["data"]["code"] async for each in second] == ["SESSION_ERROR"]
        assert not pool.stats().waiting


async def test_stopping_leaves_no_task_behind(openenv_url):
    async with gateway(openenv_url):
        pass  # the test's own runner has started its tasks by now
    before = asyncio.all_tasks()
    async with gateway(openenv_url, size=1) as (url, pool):
        sockets = [await socket_to(url, ping_interval=None) for _ in range(2)]
        for socket in sockets:
            await send(socket, "reset")
        await until(lambda: pool.stats().resets and pool.stats().waiting)
    for socket in sockets:
        await socket.wait_closed()
    await until(lambda: asyncio.all_tasks() <= before)
