"""Some clients send one ping and hang up if it is not answered, so none may be missed."""

import socket
from contextlib import nullcontext

import pytest
from websockets.frames import Frame, Opcode

from rollout_host.connection import Connection
from rollout_host.status import BUILDING, SharedStatus
from rollout_host.watchdog import Watchdog
from rollout_host.worker import BusyPeriod, Worker


def from_client(opcode, data):
    return Frame(opcode, data).serialize(mask=True)


def pong(data):
    return Frame(Opcode.PONG, data).serialize(mask=False)


@pytest.fixture
def sockets():
    client, link = socket.socketpair()
    with client, link:
        client.setblocking(False)
        yield client, link


def test_a_step_that_begins_before_the_master_knows_of_its_process_has_its_ping_answered(sockets):
    (client, link), status = sockets, SharedStatus(1)
    worker = Worker(link=link, reset=object(), busy=BusyPeriod(BUILDING))
    for activity, data in (BUILDING, b"one"), (BUILDING + 4, b"two"):
        status.activity[0] = activity
        client.send(ping := from_client(Opcode.PING, data))
        assert not Watchdog(status, grace=1).is_overdue(worker, 0)
        assert client.recv(100) == pong(data)
        assert link.recv(100) == ping  # as the process reads it, between two requests


@pytest.mark.parametrize("between", [b"", from_client(Opcode.PONG, b"")], ids=["nothing", "a pong"])
def test_a_ping_that_is_read_with_a_request_is_answered_before_the_step(sockets, between):
    client, link = sockets
    client.send(from_client(Opcode.TEXT, b"{}") + between + from_client(Opcode.PING, b"one"))
    assert next(Connection(link, 1, nullcontext).messages()) == b"{}"
    assert client.recv(100) == pong(b"one")
