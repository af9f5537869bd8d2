"""Our own TLS layer under a WebSocket link. `test_tls_and_proxies` checks certificates."""

import asyncio
import json
import os

import pytest
from aiohttp import web

from rollout import Endpoint
from rollout_transports.connector import Connector
from rollout_transports.endpoint import tls_context
from rollout_transports.errors import LinkLost
from rollout_transports.handshake import upgrade
from rollout_transports.link import LinkSettings
from rollout_transports.messages import encode
from tests.support.processes import until


async def echo(request):
    """Returns each action as the observation, and then does what its `then` says."""
    socket = web.WebSocketResponse(max_msg_size=0)
    await socket.prepare(request)
    async for frame in socket:
        action = json.loads(frame.data)["data"]
        if action.get("then") == "corrupt":
            record = b"\x17\x03\x03\x00\x20" + bytes(32)
            os.write(request.transport.get_extra_info("socket").fileno(), record)
            continue
        data = {"observation": action, "reward": 0, "done": False}
        await socket.send_json({"type": "observation", "data": data})
        if action.get("then") == "close":
            request.transport.close()
    return socket


@pytest.fixture
async def link(network):
    site = await network.site(echo, tls=True)
    connector = Connector(Endpoint(site.url, ca_file=network.ca_file), LinkSettings())
    yield await connector.open()
    await connector.aclose()


async def test_messages_of_any_size_arrive_whole(link):
    # The sizes lie around one TLS record, and around the read buffer.
    for size in (0, 2**14 - 100, 2**14, 2**16, 2**18 - 100, 2**18, 5 * 2**20, 1):
        action = {"text": os.urandom(size // 2).hex()}
        assert (await link.request("step", encode(action))).observation == action


async def test_a_reply_just_before_the_end_of_the_session_arrives(link):
    assert (await link.request("step", b'{"then":"close"}')).observation == {"then": "close"}
    await until(lambda: link.error)
    assert isinstance(link.error, LinkLost)


async def test_a_corrupt_record_drops_the_link(link):
    with pytest.raises(LinkLost):
        await link.request("step", b'{"then":"corrupt"}')


async def test_records_that_arrive_a_few_bytes_at_a_time_are_put_together(network):
    site, pumps = await network.site(echo, tls=True), []

    async def trickle(reader, writer):
        while data := await reader.read(7):
            writer.write(data)
            await asyncio.sleep(0)  # a turn of the loop, in which the other end reads
        writer.close()

    async def relay(reader, writer):
        pumps.append(asyncio.current_task())
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", site.port)
        both = trickle(reader, far_writer), trickle(far_reader, writer)
        await asyncio.gather(*both, return_exceptions=True)

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        connector = Connector(Endpoint(url, ca_file=network.ca_file), LinkSettings())
        action = {"text": os.urandom(10_000).hex()}
        reply = await (await connector.open()).request("step", encode(action))
        await connector.aclose()
        await asyncio.wait(pumps)
    assert reply.observation == action


async def test_a_handshake_that_is_cancelled_closes_its_socket():
    accepted = asyncio.Queue()
    server = await asyncio.start_server(lambda *ends: accepted.put_nowait(ends), "127.0.0.1", 0)
    async with server:
        endpoint = Endpoint(f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        dial = asyncio.create_task(upgrade(endpoint, tls_context(endpoint), 30))
        reader, writer = await accepted.get()
        assert await reader.read(1) == b"\x16"  # the client's hello
        dial.cancel()
        await asyncio.wait_for(reader.read(), 30)
        writer.close()
    assert dial.cancelled()
