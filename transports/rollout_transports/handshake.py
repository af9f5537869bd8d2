"""Opens a WebSocket: TCP, TLS and the HTTP upgrade, directly or through a proxy.

A plain and correct 101 response is accepted here, since `websockets` would double the cost of
connecting. That library checks every other response, so its errors hold.
"""

import asyncio
import base64
import logging
import os
import re
import ssl
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple, cast

from websockets.client import ClientProtocol
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.http11 import USER_AGENT, Response
from websockets.uri import parse_uri
from websockets.utils import accept_key

from .address import Address
from .endpoint import Endpoint
from .failures import rejected, unreachable
from .proxy import open_tunnel, proxy_for
from .tls import TlsTransport

# At debug level websockets logs request headers, so it gets a logger that is attached to nothing.
SILENT_LOGGER = logging.Logger("rollout.websockets", logging.CRITICAL + 1)

_SWITCHING = re.compile(
    rb"HTTP/1\.1 101 [ -~]{0,100}\r\n((?:[A-Za-z0-9-]{1,100}: [ -~]{0,4000}\r\n){1,64})\r\n"
)
_READ_SIZE = 8192
_NOT_ASKED_FOR = frozenset({"sec-websocket-extensions", "sec-websocket-protocol"})


class Upgraded(NamedTuple):
    """A connection that has just become a WebSocket, with the headers of the response."""

    transport: asyncio.Transport
    early: bytes
    """The bytes that followed the response, and have been read already."""
    headers: dict[str, str]


async def upgrade(
    endpoint: Endpoint,
    tls: ssl.SSLContext | None,
    timeout: float,
    query: str = "",
    headers: Mapping[str, str] | None = None,
) -> Upgraded:
    """Open a WebSocket to the endpoint's `/ws`. Adopt the transport before the next await.

    Raises `ConnectFailed` if the server cannot be reached, and the error for its HTTP status if it
    refuses the upgrade.
    """
    sent = {**endpoint.request_headers(), **(headers or {})}
    handshake, transport = _Handshake(endpoint.address, query, sent), None
    try:
        async with asyncio.timeout(timeout):
            transport = await _connect(handshake, endpoint, tls)
            await handshake.answered
        if handshake.error is not None:
            raise handshake.error
        return Upgraded(transport, handshake.early, handshake.headers)
    except BaseException as error:
        if transport is not None:
            transport.abort()
            del transport  # the error's traceback would keep it alive
        if isinstance(error, InvalidStatus):
            status = error.response.status_code
            raise rejected(endpoint, status, _headers_of(error.response), upgrading=True) from None
        if isinstance(error, TimeoutError):
            error = TimeoutError("timed out during opening handshake")
        if isinstance(error, OSError | WebSocketException):
            raise unreachable(endpoint, error) from None
        raise


async def _connect(
    protocol: asyncio.BufferedProtocol, endpoint: Endpoint, tls: ssl.SSLContext | None
) -> asyncio.Transport:
    address, loop = endpoint.address, asyncio.get_running_loop()

    def make_reader() -> asyncio.BufferedProtocol:
        return TlsTransport(protocol, tls, address.host) if tls else protocol

    if proxy := proxy_for(endpoint):
        tcp, reader = await open_tunnel(make_reader, address, proxy)
    else:
        tcp, reader = await loop.create_connection(make_reader, address.host, address.port)
    return reader if isinstance(reader, TlsTransport) else tcp


class _Handshake(asyncio.BufferedProtocol):
    """Sends the upgrade request. Once `answered`, it has an `error` or the response's `headers`."""

    def __init__(self, address: Address, query: str, headers: Mapping[str, str]) -> None:
        self.answered: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.error: Exception | None = None
        self.headers: dict[str, str] = {}
        self.early = b""
        self._buffer = memoryview(bytearray(_READ_SIZE))
        self._url = address.url("/ws", scheme="ws", query=query)
        self._key = base64.b64encode(os.urandom(16)).decode()
        self._is_first_read = True
        path = self._url[self._url.index("/", len("wss://")) :]
        lines = [f"{name}: {value}\r\n" for name, value in headers.items()]
        if "user-agent" not in map(str.lower, headers):
            lines.append(f"User-Agent: {USER_AGENT}\r\n")
        self._request = (
            f"GET {path} HTTP/1.1\r\nHost: {address.authority}\r\n"
            "Upgrade: websocket\r\nConnection: Upgrade\r\n"
            f"Sec-WebSocket-Key: {self._key}\r\nSec-WebSocket-Version: 13\r\n{''.join(lines)}\r\n"
        ).encode("latin-1")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).write(self._request)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        data = self._buffer[:nbytes].tobytes()
        is_first, self._is_first_read = self._is_first_read, False
        if self.answered.done():
            self.early += data
        elif not is_first:
            self._parse_fully(data)
        elif not self._accept(data):
            # Simple servers refuse in HTTP/1.0, which the parser cannot read.
            self._parse_fully(re.sub(rb"\AHTTP/1\.0 (?=[2-5])", b"HTTP/1.1 ", data))

    def connection_lost(self, exc: Exception | None) -> None:
        if self.answered.done():
            return
        if isinstance(exc, ssl.SSLError):
            self.error = exc
            self.answered.set_result(None)
        else:
            self._parser.receive_eof()
            self._read_parser_result()

    def _accept(self, data: bytes) -> bool:
        """Accept a plain, correct 101 that came in one read. Return false for anything else."""
        if not (head := _SWITCHING.match(data)):
            return False
        lines = [line.partition(": ") for line in head[1].decode().splitlines()]
        headers = {name.lower(): value.strip() for name, _, value in lines}
        if not (
            len(headers) == len(lines)
            and headers.get("upgrade", "").lower() == "websocket"
            and headers.get("connection", "").lower() == "upgrade"
            and headers.get("sec-websocket-accept") == accept_key(self._key)
            and _NOT_ASKED_FOR.isdisjoint(headers)
        ):
            return False
        self.headers, self.early = headers, data[head.end() :]
        self.answered.set_result(None)
        return True

    def _parse_fully(self, data: bytes) -> None:
        """Pass the response to `websockets` a line at a time, since a frame may follow it."""
        lines = iter(data.splitlines(keepends=True))
        while not self.answered.done() and (line := next(lines, None)):
            self._parser.receive_data(line)
            self._read_parser_result()
        self.early = b"".join(lines)

    @cached_property
    def _parser(self) -> ClientProtocol:
        parser = ClientProtocol(parse_uri(self._url), logger=SILENT_LOGGER)
        parser.key = self._key
        return parser

    def _read_parser_result(self) -> None:
        self.error, events = self._parser.handshake_exc, self._parser.events_received()
        cause: BaseException | None = self.error
        while cause is not None:  # a traceback would keep the whole connection alive
            cause = cause.with_traceback(None).__cause__
        if events and isinstance(events[0], Response):
            self.headers = _headers_of(events[0])
        if events or self.error:
            self.answered.set_result(None)


def _headers_of(response: Response) -> dict[str, str]:
    return {name.lower(): value for name, value in response.headers.raw_items()}
