"""An app's own sockets, and a built env that serves another client."""

import asyncio
import json
from contextlib import contextmanager

import pytest
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from rollout_host.asgi import Caller
from rollout_host.env_factory import EnvFactory
from rollout_host.event_loop import LazyLoop
from rollout_host.settings import HostSettings
from rollout_transports.errors import AuthFailed
from rollout_transports.wire.routes import Request
from tests.support import web_apps
from tests.support.hosts import hosting
from tests.support.processes import wait_until

APPS = "tests.support.web_apps"


def user(name, port=1):
    return Caller(Request("GET", "/ws", headers={"x-user": name}), ("127.0.0.1", port))


@contextmanager
def built_from(loaded, caller=None):
    source, loop = EnvFactory(loaded, HostSettings(spec="it"), lambda: None), LazyLoop()
    try:
        yield source, loop, source.build(loop, caller)
    finally:
        loop.close()
        loop.loop.close()
        asyncio.set_event_loop(None)


def test_a_socket_is_opened_anew_for_another_client():
    with built_from(web_apps.with_sockets(), user("ann")) as (source, loop, env):
        for name in "ann", "bob":
            env.set_caller(user(name, port=2))
            assert env.reset({})["data"]["observation"] == {"user": name}
        assert source.answer(Request("GET", "/whoami"), loop, user("cy"), env).body == b'"cy"'
        with pytest.raises(AuthFailed):
            env.set_caller(user("banned"))


@pytest.mark.parametrize("as_app", [False, True])
def test_a_built_env_answers_requests_without_being_built_again(as_app):
    from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

    class Move(Action):
        pass

    class Counted(Environment):
        built = 0

        def __init__(self):
            super().__init__()
            Counted.built += 1

        def reset(self):
            raise AssertionError

        def step(self, action: Move):
            raise AssertionError

        state = property(lambda _: State(step_count=7))

    loaded = create_fastapi_app(Counted, Move, Observation) if as_app else Counted
    with built_from(loaded, user("ann")) as (source, loop, env):
        before = Counted.built
        replies = [
            source.answer(Request("GET", path), loop, user("bob"), env)
            for path in ("/schema", "/metadata", "/state")
        ]
    assert [each.status for each in replies] == [200] * 3
    assert (json.loads(replies[2].body)["step_count"], Counted.built) == (7, before)


def socket_at(host, path="/harness?key=right", **options):
    return connect(f"ws{host.url[4:]}{path}", proxy=None, open_timeout=60, **options)


@pytest.fixture(scope="module")
def host():
    with hosting(f"{APPS}:with_sockets", "--step-timeout", 0.5) as served:
        yield served


def test_an_apps_own_socket(host):
    with socket_at(host, subprotocols=["one", "two"]) as link:
        assert link.subprotocol == "one" and link.recv(30)
        link.send([b"ab", b"c"])
        assert link.recv(30) == b"cba"
        link.send("1")  # which is longer than a step may be
        assert link.recv(30) == "awake"
        link.send("bye")
        with pytest.raises(ConnectionClosed, match=r"4001.*asked to"):
            link.recv(30)


def test_each_socket_has_its_own_memory_and_files(host):
    with socket_at(host) as one, socket_at(host) as other:
        for link in one, other:
            assert json.loads(link.recv(30)) == {"in memory": 1, "on disk": 1}


@pytest.mark.parametrize("path", ["/harness?key=wrong", "/nowhere"])
def test_the_app_may_refuse_a_socket(host, path):
    with pytest.raises(InvalidStatus, match="403"):
        socket_at(host, path)


def test_a_handler_that_hangs_is_ended_when_its_client_leaves(host):
    with socket_at(host, close_timeout=0) as link:
        link.recv(30)
        link.send("600")
        assert host.workers()
    wait_until(lambda: not host.workers())


def test_a_socket_counts_as_a_session_until_its_handler_has_cleaned_up(log):
    log.touch()
    with hosting(f"{APPS}:with_sockets", "--max-sessions", 1, "--share", log) as host:
        with socket_at(host):
            with pytest.raises(InvalidStatus, match="503"):
                socket_at(host)
            with socket_at(host, "/ws") as session:
                assert "CAPACITY_REACHED" in session.recv(30)
        wait_until(lambda: not host.workers())
        assert log.read_text() == "cleaned up"
        with socket_at(host) as link:
            assert link.recv(30)


def test_openenvs_harness():
    with hosting(f"{APPS}:with_harness") as host:
        for _ in range(2):
            with socket_at(host, "/harness") as link:
                assert json.loads(link.recv(60))["type"] == "session_started"
                for turn in 1, 2:
                    link.send(json.dumps({"type": "message", "content": "hello"}))
                    assert json.loads(link.recv(60))["data"] == {"response": f"{turn}: hello"}
