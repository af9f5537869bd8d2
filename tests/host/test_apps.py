"""WSGI apps, routes that name their env, and HTTP as other clients send it."""

import http.client
import json
import socket
from urllib.parse import urlsplit

import pytest

import rollout
from rollout import Local, Pool, Wire
from tests.support.hosts import hosting

APPS = "tests.support.web_apps"
BARE = Wire(action="bare")


async def add_one(episode):
    return {"add": 1}


def app_file(tmp_path, expression):
    (tmp_path / "made.py").write_text(f"from {APPS} import *\napp = {expression}\n")
    return f"{tmp_path}/made.py:app"


@pytest.mark.parametrize("app", ["flask_app()", "flask_app", "plain_wsgi"])
async def test_a_wsgi_app(tmp_path, app):
    target = Local(app_file(tmp_path, app))
    cell = (await rollout.run(target, add_one, episodes=8, concurrency=4, wire=BARE)).cells[0]
    assert (cell.outcomes, cell.mean_reward) == ({"done": 8}, 3)


async def test_a_flask_app_is_forked(tmp_path):
    target = Local(app_file(tmp_path, "flask_app()"))
    async with Pool(target, size=2, wire=BARE) as pool, pool.session() as env:
        await env.reset(start=1)
        async with env.fork(1) as [clone]:
            assert (await clone.step({"add": 5})).reward == 6
        assert (await env.step({"add": 2})).reward == 3


@pytest.mark.parametrize("framework", ["fastapi", "flask"])
@pytest.mark.parametrize(
    "routes",
    [
        ("env_id", "/step", "/state/{env_id}"),
        ("env_id", "/step/{env_id}", "/state/{env_id}"),
        ("id", "/step/{id}", "/state/{id}"),
        ("game", "/step/{game}", "/state/{game}"),
        ("session_id", "/step/{id}", "/state/{id}"),
        ("env_id", "/envs/{env_id}/step", "/envs/{env_id}/state"),
    ],
)
async def test_a_route_that_names_its_env(tmp_path, framework, routes):
    target = Local(app_file(tmp_path, f"with_ids{framework, *routes}"))
    wire = BARE if framework == "flask" else None
    async with Pool(target, size=2, wire=wire) as pool, pool.sessions(2) as envs:
        for env in envs:
            await env.reset()
        results = await pool.gather_steps(envs, [{"add": 1}, {"add": 4}])
        assert [each.reward for each in results] == [0, 4]
        assert await envs[0].state() == {"total": 1}


@pytest.fixture(scope="module")
def flask_host():
    with hosting(f"{APPS}:flask_app") as host:
        yield urlsplit(host.url)


def test_a_chunked_post(flask_host):
    client = http.client.HTTPConnection(flask_host.netloc, timeout=30)
    client.request("POST", "/echo/%C3%A9?n=1", iter([b"one ", b"two" * 50_000]))
    said = json.load(client.getresponse())
    assert said == {"word": "é", "n": "1", "body": "one " + "two" * 50_000}


def test_a_client_that_waits_to_be_asked_for_its_body(flask_host):
    with socket.create_connection((flask_host.hostname, flask_host.port), 30) as link:
        link.sendall(b"POST /echo/a HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\n")
        link.sendall(b"Content-Length: 2\r\n\r\n")
        assert link.recv(1000) == b"HTTP/1.1 100 Continue\r\n\r\n"
        link.sendall(b"hi")
        assert b'"body":"hi"' in link.makefile("rb").read()


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"zz\r\n", b"400"), (b"1100000\r\n" + b"x" * 0x1100000, b"413")],
    ids=["malformed", "long"],
)
def test_chunks_that_are_malformed_or_too_long(flask_host, body, status):
    with socket.create_connection((flask_host.hostname, flask_host.port), 30) as link:
        link.sendall(
            b"POST /echo/a HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n" + body
        )
        assert link.recv(1000).split()[1] == status
