"""Against the real server. `tests/heavy` also tries a real release that ignores the id."""

import anyio
import pytest
from aiohttp import web

from rollout import EnvError, EpisodeLost, Pool, ProtocolError, StepTimeout, Timeouts, collect
from rollout.testing import FaultRelay
from tests.support.history import active, advance, is_genuine, policy, seeds
from tests.support.processes import until
from tests.support.sites import play_once


@pytest.fixture
async def server(openenv_url, request):
    """The URL of one of the server's envs, which must be left with no slot taken."""
    url = f"{openenv_url}/{getattr(request, 'param', 'unseeded')}"
    await until(lambda: active(url) == 0)
    yield url
    await until(lambda: active(url) == 0, 20)


@pytest.fixture
async def relay(server):
    async with FaultRelay(server) as relay:
        yield relay


def attached(url, size=1, **options):
    return Pool(url, size=size, resume="attach", **options)


async def drop_idle(pool, relay, code=None):
    relay.cut(code)
    await until(lambda: pool.stats().open == 0)


@pytest.mark.parametrize("code", [None, 1011])
async def test_an_idle_drop_on_an_unseeded_env_resumes(server, relay, code):
    async with attached(relay.url) as pool, pool.session() as env:
        chain = (await env.reset()).observation["chain"]
        for add in range(3):
            await drop_idle(pool, relay, code)
            chain = advance(chain, add)
            assert (await env.step({"add": add})).observation["chain"] == chain
            assert active(server) == 1
        stats = pool.stats()
        assert (stats.reattaches, stats.replays, stats.lost) == (3, 0, 0)
    assert active(server) == 0


@pytest.mark.parametrize("fault", ["before", "after"])
async def test_a_lost_reply_on_an_unseeded_env_loses_the_episode(relay, fault):
    async with attached(relay.url) as pool, pool.session() as env:
        await env.reset()
        relay.plan(fault)
        with pytest.raises(EpisodeLost):
            await env.step({"add": 5})
        assert pool.stats().reattaches == 0


@pytest.mark.parametrize("server", ["slots1"], indirect=True)
@pytest.mark.parametrize("reattached", [False, True])
async def test_a_lost_reply_never_applies_a_step_twice(relay, reattached):
    async with attached(relay.url) as pool, pool.session() as env:
        await env.reset(seed=1)
        await env.step({"add": 1})
        if reattached:
            await drop_idle(pool, relay)
            relay.plan(None)  # the request that confirms the id
        relay.plan("after")
        assert (await env.step({"add": 5})).observation["total"] == 6
        assert (pool.stats().replays, pool.stats().reattaches) == (1, reattached)


@pytest.mark.parametrize("server", ["slots3"], indirect=True)
async def test_a_full_server_is_back_pressure(server):
    async with attached(server, 8) as pool, collect(pool, policy, seeds(16)) as groups:
        episodes = [episode async for group in groups for episode in group.episodes]
        assert pool.stats().refusals
    assert len(episodes) == 16 and all(map(is_genuine, episodes))
    assert active(server) == 0


@pytest.mark.parametrize("server", ["slots1"], indirect=True)
async def test_the_slot_comes_back_however_a_session_ends(server):
    async with attached(server, timeouts=Timeouts(step=2)) as pool, pool.session() as env:
        await env.reset()
        with pytest.raises(EnvError, match="SESSION_ERROR"):
            await env.step({"poison": True})
        await env.reset()
        with pytest.raises(StepTimeout):
            await env.step({"sleep": 2.2})
        await env.reset()
        with anyio.move_on_after(0.05):
            await env.step({"sleep": 0.3})
        assert (await env.reset()).observation["total"] == 0


async def test_cancelling_while_sessions_are_made_leaves_none(server):
    async with attached(server, 16) as pool, anyio.create_task_group() as group:
        group.start_soon(pool.sessions(16).__aenter__)
        await until(lambda: active(server))
        group.cancel_scope.cancel()


@pytest.mark.parametrize("server", ["slots1"], indirect=True)
async def test_a_close_that_is_cut_is_sent_again(relay):
    async with attached(relay.url) as pool, pool.session() as env:
        await env.reset()
        await drop_idle(pool, relay)
        relay.plan("before", "before")
    assert relay.injected["before"] == 2


@pytest.mark.parametrize("server", ["slots1"], indirect=True)
async def test_a_session_that_the_server_forgot_falls_to_replay_at_once(server, relay):
    async with attached(relay.url, timeouts=Timeouts(connect=10**4)) as pool, pool.session() as env:
        await env.reset(seed=1)
        await env.step({"add": 2})
        await drop_idle(pool, relay)
        connector = pool.lender.servers[0].connector
        await connector._end_session(
            *connector._ids.values(), 10
        )  # as a restart or the reaper would
        assert (await env.step({"add": 3})).observation["total"] == 5
        assert (pool.stats().reattaches, pool.stats().replays) == (0, 1)


async def test_a_factory_that_fails_is_an_env_error(openenv_url):
    with pytest.raises(EnvError, match="FACTORY_ERROR"):
        await play_once(f"{openenv_url}/broken", resume="attach")


def maker_of_sessions(on_socket, calls):
    async def handler(request):
        if request.path == "/mcp":
            calls.append((await request.json())["method"].removeprefix("openenv/session/"))
            return web.json_response({"result": {"session_id": "ours"}})
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.receive()
        await socket.send_json(on_socket)
        await socket.receive()
        return socket

    return handler


@pytest.mark.parametrize(
    ("on_socket", "said"),
    [
        ({"type": "mcp", "data": {"result": {"session_id": "another"}}}, "does not honour"),
        ({"type": "error", "data": {"code": "CAPACITY_REACHED"}}, "does not honour"),
        ({"type": "error", "data": {"code": "UNKNOWN_TYPE"}}, "does not honour"),
        ({"type": "error", "data": {"code": "SESSION_ERROR"}}, "sticky routing"),
    ],
)
async def test_a_server_that_does_not_honour_the_id_is_found_out(network, on_socket, said):
    calls = []
    site = await network.site(maker_of_sessions(on_socket, calls))
    with pytest.raises(ProtocolError, match=said):
        await play_once(site.url, resume="attach")
    assert calls == ["create", "close"]
