"""The routes beside the socket, and who may use them."""

import asyncio

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from websockets import InvalidStatus

from rollout import Endpoint, RetryPolicy
from tests.support.by_hand import by_hand, serving
from tests.support.gateways import ask, gateway, socket_to
from tests.support.processes import free_port

OURS, THEIRS = "token-of-the-client", "token-of-the-server"
BEARER = {"Authorization": f"Bearer {OURS}"}


async def fetch(url, body=None, headers=None):
    method = "GET" if body is None else "POST"
    async with aiohttp.request(method, url, json=body, headers=headers) as reply:
        return reply.status, await reply.text()


async def test_descriptions_and_tasks_come_from_whichever_server_answers():
    from tests.support.task_env import app

    dead = f"127.0.0.1:{free_port()}"
    async with serving(app()) as upstream, gateway([dead, upstream]) as (url, _):
        env = (await fetch(f"{url}/list_environments"))[1].strip('[]"')
        for path, body in {
            "/schema": None,
            "/metadata": None,
            "/openapi.json": None,
            f"/{env}/splits": None,
            f"/{env}/num_tasks": {"split": "test"},
            f"/{env}/task": {},
            "/mcp": {"jsonrpc": "2.0", "id": 1, "method": "tools/list"},
        }.items():
            assert await fetch(url + path, body) == await fetch(upstream + path, body)
        assert (await fetch(f"{url}/health"))[0] == 200
        for path in ("/reset", "/step"):
            status, words = await fetch(url + path, {})
            assert (status, "WebSocket" in words) == (400, True)


async def test_a_server_written_by_hand_gets_health_and_a_schema():
    async with by_hand(health=False) as server, gateway(server.url, transport="http") as (url, _):
        assert (await fetch(f"{url}/health"))[0] == 200
        assert '"move"' in (await fetch(f"{url}/schema"))[1]


async def test_with_no_server_it_is_not_healthy():
    async with gateway(f"127.0.0.1:{free_port()}", retry=RetryPolicy(attempts=1)) as (url, _):
        assert [(await fetch(url + path))[0] for path in ("/health", "/schema")] == [503, 502]


async def test_a_token_is_needed_but_for_health_and_a_foreign_page_is_refused(openenv_url):
    async with gateway(openenv_url, token=OURS) as (url, _):
        foreign = {**BEARER, "Origin": "https://elsewhere.example"}
        for headers, status in (({}, 401), (foreign, 403)):
            assert (await fetch(f"{url}/schema", headers=headers))[0] == status
            assert (await fetch(f"{url}/mcp", {}, headers))[0] == status
            with pytest.raises(InvalidStatus, match=str(status)):
                await socket_to(url, additional_headers=headers)
        assert (await fetch(f"{url}/health"))[0] == 200
        async with socket_to(url, additional_headers=BEARER) as socket:
            assert "observation" in await ask(socket, "reset")


async def test_neither_token_crosses_or_is_logged(caplog):
    seen = []

    async def echo(request):
        seen.append(f"{request.url} {dict(request.headers)}")
        if request.path != "/ws":
            return web.Response(status=500, text=seen[-1], headers={"Set-Cookie": THEIRS})
        await (socket := web.WebSocketResponse()).prepare(request)
        async for _ in socket:
            error = {"code": "EXECUTION_ERROR", "message": str(request.headers)}
            await socket.send_json({"type": "error", "data": error})
        return socket

    async with (
        RawTestServer(echo, access_log=None) as upstream,
        gateway(Endpoint(f"127.0.0.1:{upstream.port}", token=THEIRS), token=OURS) as (url, _),
        socket_to(url, f"?token={OURS}", additional_headers=BEARER) as socket,
    ):
        told = [await ask(socket, "reset"), await fetch(f"{url}/metadata?t={OURS}", None, BEARER)]
        reader, writer = await asyncio.open_connection(*socket.remote_address)
        writer.write(f"GET /ws HTTP/1.1\r\nAuthorization Bearer {OURS}\r\n\r\n".encode())
        assert b" 400 " in await reader.readline()
        writer.close()
    assert all("***" in str(each) and THEIRS not in str(each) for each in told)
    assert all(THEIRS in each and OURS not in each for each in seen)
    assert OURS not in caplog.text
    assert THEIRS not in caplog.text
