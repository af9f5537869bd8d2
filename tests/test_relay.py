"""The fault relay, seen by a bare client."""

import asyncio
import time

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from rollout import UsageError
from rollout.testing import FaultRelay
from tests.support.history import active
from tests.support.processes import until
from tests.support.scripted import scripted

STEP = '{"type": "step", "data": {}}'


def dial(relay):
    return connect(f"ws{relay.url[4:]}/ws", proxy=None, close_timeout=0.1)


@pytest.mark.parametrize("code", [None, 1011])
@pytest.mark.parametrize(
    ("fault", "ran", "replies"), [("before", 0, 0), ("after", 1, 0), ("idle", 1, 1)]
)
async def test_each_cut_falls_where_it_says(fault, ran, replies, code):
    async with (
        scripted() as server,
        FaultRelay(server.url, rate=1, faults=[fault], close_code=code) as relay,
    ):
        async with dial(relay) as socket:
            await socket.send(STEP)
            for _ in range(replies):
                await socket.recv()
            with pytest.raises(ConnectionClosed):
                await socket.recv()
        await until(lambda: not server.sockets and not relay.connections)
    assert (len(server.steps), socket.close_code, relay.injected) == (ran, code or 1006, {fault: 1})


async def test_delay_and_blackhole():
    async with (
        scripted() as server,
        FaultRelay(server.url, delay=0.2) as relay,
        dial(relay) as socket,
    ):
        started = time.monotonic()
        await socket.send(STEP)
        await socket.recv()
        assert time.monotonic() - started >= 0.2
        relay.blackhole()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(await socket.ping(), 0.3)
        assert len(server.sockets) == 1


def test_http_passes_through_to_the_path_prefix(openenv_url):
    with FaultRelay(f"{openenv_url}/slots37") as relay:
        assert active(relay.url) == 0


@pytest.mark.parametrize("options", [{"rate": 2}, {"faults": ["fire"]}, {"close_code": 1006}])
def test_bad_settings_are_refused(options):
    with pytest.raises(UsageError):
        FaultRelay("127.0.0.1:1", **options)
