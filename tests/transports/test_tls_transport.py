"""Our own TLS layer under a WebSocket link. `test_tls_and_proxies` checks certificates."""

import json
import os

import pytest
from aiohttp import web

from rollout import Endpoint
from rollout_transports.connector import Connector
from rollout_transports.errors import LinkLost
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
