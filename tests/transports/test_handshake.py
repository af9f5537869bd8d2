"""Our own upgrade, beside the client of `websockets`, on the same responses."""

import asyncio
import re
from contextlib import asynccontextmanager, suppress

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidHandshake
from websockets.utils import accept_key

from rollout import ConnectFailed, Endpoint, ProtocolError
from rollout_transports.connector import Connector
from rollout_transports.handshake import upgrade
from rollout_transports.link import LinkSettings
from tests.support.processes import until

GOOD = (
    "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    "Sec-WebSocket-Accept: ACCEPT\r\n\r\n"
)


def plus(line):
    return f"{GOOD[:-2]}{line}\r\n\r\n"


@asynccontextmanager
async def answering(response, *, cut=None, hang_up=False):
    """Yields its address, the requests, and what each client sent after that until it left."""
    requests, rests = [], []

    async def serve(reader, writer):
        with suppress(ConnectionError):
            requests.append(request := (await reader.readuntil(b"\r\n\r\n")).decode())
            key = re.search(r"Sec-WebSocket-Key: (\S+)", request)[1]
            data = response.replace("ACCEPT", accept_key(key)).encode("latin-1")
            writer.write(data[:cut])
            if cut:
                await asyncio.sleep(0.02)
                writer.write(data[cut:])
            if not hang_up:
                rests.append(await reader.read())
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", requests, rests


@pytest.mark.parametrize("cut", [None, 20, -4])
@pytest.mark.parametrize(
    "response",
    [
        GOOD,
        GOOD.replace("Connection: Upgrade", "connection:keep-alive, UPGRADE"),
        plus("Set-Cookie: a=1\r\nSet-Cookie: b=\xe9"),
    ],
)
async def test_a_right_response_is_accepted_and_what_follows_it_is_kept(response, cut):
    async with answering(response + "\x81\x01\n", cut=cut) as (address, _, _):
        opened = await upgrade(Endpoint(address), None, 30)
        opened.transport.abort()
    assert (opened.early, opened.headers["upgrade"]) == (b"\x81\x01\n", "websocket")


@pytest.mark.parametrize(
    "response",
    [
        GOOD.replace("ACCEPT", "s3pPLMBiTxaQ9kYGzzhZRbK+xOo="),
        GOOD.replace("Sec-WebSocket-Accept", "Other"),
        GOOD.replace("Upgrade: websocket", "Upgrade: h2c"),
        GOOD.replace("Connection: Upgrade", "Connection: close"),
        plus("Sec-WebSocket-Accept: ACCEPT"),
        plus("Sec-WebSocket-Extensions: permessage-deflate"),
        plus("Sec-WebSocket-Protocol: chat"),
        plus("Bad Name: 1"),
        GOOD[:-2],
        "SSH-2.0-OpenSSH\r\n",
        "",
    ],
)
async def test_a_wrong_response_gets_the_error_that_websockets_gives(response):
    async with answering(response, hang_up=True) as (address, _, _):
        with pytest.raises(InvalidHandshake) as theirs:
            await connect(f"ws://{address}/ws", compression=None, proxy=None)
        with pytest.raises(ConnectFailed) as ours:
            await upgrade(Endpoint(address), None, 30)
    assert f"cannot connect ({theirs.value})" in str(ours.value)


async def test_a_redirect_is_named_and_not_followed():
    moved = "HTTP/1.1 307 Moved\r\nLocation: /else\r\nContent-Length: 0\r\n\r\n"
    async with answering(moved) as (address, requests, rests):
        with pytest.raises(ProtocolError, match="HTTP 307 to /else"):
            await upgrade(Endpoint(address), None, 30)
        await until(lambda: rests == [b""])
    assert len(requests) == 1


@pytest.mark.parametrize("headers", [{"X-Team": "a"}, {"user-agent": "mine"}])
async def test_the_request_is_that_of_websockets_with_a_fresh_key(headers):
    async with answering(GOOD, hang_up=True) as (address, requests, _):
        for _ in range(2):
            opened = await upgrade(Endpoint(f"{address}/a b?x=1", headers=headers), None, 30, "y=2")
            opened.transport.abort()
        url = f"ws://{address}/a%20b/ws?x=1&y=2"
        await (await connect(url, additional_headers=headers, compression=None, proxy=None)).close()
    assert len(set(requests)) == 3
    assert len({re.sub(r"Key: [\w+/]{22}==", "", each) for each in requests}) == 1


@pytest.mark.parametrize("cancelled", [False, True])
async def test_an_upgrade_that_is_given_up_closes_its_socket(cancelled):
    async with answering("") as (address, requests, rests):
        dial = asyncio.create_task(upgrade(Endpoint(address), None, 30 if cancelled else 1))
        await until(lambda: requests)
        if cancelled:
            dial.cancel()
        with pytest.raises(asyncio.CancelledError if cancelled else ConnectFailed):
            await dial
        await until(lambda: rests == [b""])


async def test_a_normal_close_is_answered_with_a_masked_one():
    async with answering(GOOD + "\x88\x02\x03\xe8", cut=-4) as (address, _, rests):
        connector = Connector(Endpoint(address), LinkSettings())
        link = await connector.open()
        await until(lambda: rests)
        await connector.aclose()
    head, mask, code = rests[0][:2], rests[0][2:6], rests[0][6:]
    assert (head, bytes(map(int.__xor__, code, mask))) == (b"\x88\x82", b"\x03\xe8")
    assert link.error.close_code == 1000


async def test_a_goodbye_that_is_never_answered_ends_by_itself(monkeypatch):
    monkeypatch.setattr("rollout_transports.websocket._CLOSE_TIMEOUT", 0.05)
    async with answering(GOOD) as (address, _, rests):
        connector = Connector(Endpoint(address), LinkSettings())
        await connector.close(await connector.open())
        await until(lambda: rests)
    assert (rests[0][:2], connector.links) == (b"\x81\x90", set())
