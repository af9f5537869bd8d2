"""Who may use an env under `rollout serve`."""

import json

import aiohttp
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

from rollout import AuthFailed, Endpoint, Pool
from rollout_envs.builtin import find_env
from rollout_envs.builtin.server import serve
from tests.support import forks
from tests.support.hosts import hosting

OPENENV, BY_HAND = "tests.support.hosted_openenv", "tests.support.hosted_apps:guarded_by_hand"
BEARER = {"Authorization": "Bearer open-sesame"}


def served(spec):
    return hosting(spec, "--wire", "action=bare", python=forks.python("server"))


async def first_reply(url, frame, headers):
    async with connect(f"ws{url[4:]}", additional_headers=headers, proxy=None) as socket:
        await socket.send(json.dumps(frame))
        return json.loads(await socket.recv())


@pytest.mark.parametrize(
    "check", ["by_http_middleware", "by_asgi_middleware", "by_wrapping", "by_dependency", None]
)
async def test_an_apps_own_check_holds_on_its_sockets(check):
    with served(f"{OPENENV}:{check}" if check else BY_HAND) as host:
        for path in "/ws", "/mcp":
            for headers in {}, {"Authorization": "Bearer wrong"}:
                async with connect(
                    f"ws{host.url[4:]}{path}", additional_headers=headers, proxy=None
                ) as socket:
                    assert json.loads(await socket.recv())["data"]["code"] == "UNAUTHORIZED"
                    with pytest.raises(ConnectionClosed):
                        await socket.recv()
        with pytest.raises(AuthFailed, match="refused this client"):
            async with Pool(host.url, size=1) as pool, pool.session():
                pass
        known = Endpoint(host.url, token="open-sesame")
        async with Pool(known, size=2) as pool, pool.session() as env:
            first = await env.reset()
            async with env.fork(1) as [fork]:
                assert (await fork.step({})).reward == 1
    assert check or first.observation["client"] > 0  # the app sees the client's own address


@pytest.mark.parametrize("check", ["by_http_middleware", "by_dependency"])
async def test_and_on_its_other_routes(check):
    create = {"jsonrpc": "2.0", "id": 1, "method": "openenv/session/create"}
    with served(f"{OPENENV}:{check}") as host:
        for headers, status in ({}, 401), (BEARER, 200):
            async with aiohttp.ClientSession(host.url, headers=headers) as http:
                assert (await http.get("/schema")).status == status
                made = await http.post("/mcp", json=create)
                assert (made.status, "session_id" in await made.text()) == (status, status == 200)


async def test_a_pool_that_hosts_the_app_itself_needs_no_token():
    async with Pool(f"local:{OPENENV}:by_http_middleware", size=1) as pool, pool.session() as env:
        await env.reset()
        assert (await env.step({})).reward == 1


async def test_a_builtin_env_refuses_a_page_of_another_origin():
    async with serve(find_env("guess")) as url:
        with pytest.raises(InvalidStatus, match="403"):
            await first_reply(f"{url}/ws", {"type": "state"}, {"Origin": "https://other.example"})
        own = await first_reply(f"{url}/ws", {"type": "state"}, {"Origin": url})
        assert own["type"] == "state"
