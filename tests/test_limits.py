"""Input past a limit of size or nesting is refused by name, in a process with little memory."""

import asyncio
import resource
import socket
from contextlib import suppress

import pytest
from aiohttp import web

from tests.support import runs
from tests.support.gateways import ask, assert_closes_on_a_huge_frame, socket_to
from tests.support.hosts import hosting
from tests.support.sites import Network, tiny_env

pytestmark = pytest.mark.slow

DEEP = b'{"a":' * 10**6


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (400 * 2**20,) * 2)


async def run(*arguments):
    arguments = ("run", *arguments, "--episodes", 1, "--max-steps", 1)
    done = await asyncio.to_thread(runs.rollout, *arguments, preexec_fn=cap)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


async def endless(request):
    await (response := web.StreamResponse()).prepare(request)
    with suppress(ConnectionError):
        for _ in range(2000):
            await response.write(b" " * 2**20)
    return response


async def deep(request):
    return web.Response(body=DEEP)


@pytest.mark.parametrize(("reply", "limit"), [(endless, "104,857,600 bytes"), (deep, "not JSON")])
@pytest.mark.parametrize("path", ["/openapi.json", "/step", "/v1/chat/completions"])
async def test_a_servers_reply(tmp_path, path, reply, limit):
    async def server(request):
        return await (reply if request.path == path else tiny_env)(request)

    async with Network(tmp_path) as network:
        url = (await network.site(server)).url
        by_model = ("builtin:guess", "--model", "m", "--base-url", f"{url}/v1")
        by_function = (url, "--transport", "http", "--policy", "tests.support.runs:adding")
        code, said = await run(*(by_model if "chat" in path else by_function))
    if path == "/openapi.json":  # the server is then played as one that has none
        assert code == 0 and "stateless http" in said, said
    else:
        assert code == 1 and limit in said, said


@pytest.mark.parametrize(
    ("name", "start", "size", "limit"),
    [
        ("tasks.jsonl", DEEP, 0, "too deep"),
        ("tasks.json", b"[" + DEEP, 0, "too deep"),
        ("tasks.csv", b"seed\n", 2**30 + 1, "1,024 MiB"),
        ("tasks.csv", b"seed\n" + b"1" * 10**4, 2**29, "over"),
        ("tasks.jsonl", b'{"seed": "' + b"1" * 10**4, 2**29, "over"),
    ],
    ids=lambda each: str(each)[:12],
)
async def test_a_task_file(tmp_path, name, start, size, limit):
    with (tmp_path / name).open("wb") as file:
        file.write(start)
        file.truncate(max(size, len(start)))
    code, said = await run("builtin:guess", "--tasks", tmp_path / name)
    assert code == 2 and limit in said, said


async def test_a_request_to_the_host():
    with hosting("local:tests.support.fuzz.host:Quiet", preexec_fn=cap) as host:
        async with socket_to(host.url) as link:
            await link.send(DEEP.decode())
            assert "200 deep" in await link.recv()
        assert_closes_on_a_huge_frame(host.url)
        with socket.create_connection(("127.0.0.1", int(host.url.rpartition(":")[2]))) as plain:
            plain.sendall(b"POST /mcp HTTP/1.1\r\nHost: 127.0.0.1\r\n")
            plain.sendall(b"Content-Length: 99999999999\r\n\r\n")
            assert b" 413 " in plain.recv(1000)
        async with socket_to(host.url) as link:
            assert "observation" in await ask(link, "reset")
