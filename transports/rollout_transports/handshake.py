"""Opens a WebSocket: TCP, TLS and the HTTP upgrade, directly or through a proxy.

On a direct connection, a plain and correct 101 response is accepted here, since `websockets` would
double the cost of connecting. That library checks every other response, so its errors hold.
"""

import asyncio
import base64
import logging
import os
import re
import ssl
from collections.abc import Mapping
from typing import NamedTuple, cast

from websockets.asyncio.client import ClientConnection, connect
from websockets.client import ClientProtocol
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.http11 import USER_AGENT, Response
from websockets.uri import parse_uri
from websockets.utils import accept_key

from .address import Address
from .endpoint import Endpoint
from .failures import rejected, unreachable
from .proxy import proxy_for
from .tls import TlsTransport


class Upgraded(NamedTuple):
    """A connection that has just become a WebSocket, with the headers of the response."""

    transport: asyncio.Transport
    early: bytes
    """The bytes that followed the response, and have been read already."""
    headers: dict[str, str]


class _ProxiedUpgrade(ClientConnection):
    """Stops parsing at the end of the HTTP response, since a frame may follow it at once."""

    early = b""

    def data_received(self, data: bytes) -> None:
        lines = iter(data.splitlines(keepends=True))
        while self.response is None and (line := next(lines, None)):
            super().data_received(line)
        self.early += b"".join(lines)


class _NoRedirects(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc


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
    address, sent = endpoint.address, {**endpoint.request_headers(), **(headers or {})}
    try:
        if proxy := proxy_for(endpoint):
            return await _upgrade_through_proxy(
                proxy, address.url("/ws", scheme="ws", query=query), sent, tls, timeout
            )
        return await _upgrade_directly(address, query, sent, tls, timeout)
    except InvalidStatus as error:
        status, received = error.response.status_code, _headers_of(error.response)
        raise rejected(endpoint, status, received, upgrading=True) from None
    except (OSError, WebSocketException) as error:
        raise unreachable(endpoint, error) from None


async def _upgrade_directly(
    address: Address,
    query: str,
    headers: Mapping[str, str],
    tls: ssl.SSLContext | None,
    timeout: float,
) -> Upgraded:
    handshake, transport = _DirectUpgrade(address, query, headers), None
    try:
        async with asyncio.timeout(timeout):
            transport = await _connect(handshake, address, tls)
            await handshake.answered
        if handshake.error is not None:
            raise handshake.error
    except BaseException as error:
        if transport is not None:
            transport.abort()
            del transport  # the error's traceback would keep it alive
        if isinstance(error, TimeoutError):
            raise TimeoutError("timed out during opening handshake") from error
        raise
    return Upgraded(transport, handshake.early, handshake.headers)


async def _connect(
    protocol: asyncio.BufferedProtocol, address: Address, tls: ssl.SSLContext | None
) -> asyncio.Transport:
    tcp, reader = await asyncio.get_running_loop().create_connection(
        lambda: TlsTransport(protocol, tls, address.host) if tls else protocol,
        address.host,
        address.port,
    )
    return reader if isinstance(reader, TlsTransport) else tcp


async def _upgrade_through_proxy(
    proxy: str, url: str, headers: Mapping[str, str], tls: ssl.SSLContext | None, timeout: float
) -> Upgraded:
    connection = await _NoRedirects(
        url,
        additional_headers=headers,
        ssl=tls,
        proxy=proxy,
        open_timeout=timeout,
        ping_interval=None,
        compression=None,  # zlib state would be most of a session's memory
        logger=SILENT_LOGGER,
        create_connection=_ProxiedUpgrade,
    )
    assert isinstance(connection, _ProxiedUpgrade) and connection.response
    return Upgraded(connection.transport, connection.early, _headers_of(connection.response))


# At debug level websockets logs request headers, so it gets a logger that is attached to nothing.
SILENT_LOGGER = logging.Logger("rollout.websockets", logging.CRITICAL + 1)

_SWITCHING = re.compile(
    rb"HTTP/1\.1 101 [ -~]{0,100}\r\n((?:[A-Za-z0-9-]{1,100}: [ -~]{0,4000}\r\n){1,64})\r\n"
)
_READ_SIZE = 8192
_NOT_ASKED_FOR = frozenset({"sec-websocket-extensions", "sec-websocket-protocol"})


class _DirectUpgrade(asyncio.BufferedProtocol):
    """Sends the upgrade request. Once `answered`, it has an `error` or the response's `headers`."""

    def __init__(self, address: Address, query: str, headers: Mapping[str, str]) -> None:
        self.answered: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.error: Exception | None = None
        self.headers: dict[str, str] = {}
        self.early = b""
        self._buffer = memoryview(bytearray(_READ_SIZE))
        self._url = address.url("/ws", scheme="ws", query=query)
        self._key = base64.b64encode(os.urandom(16)).decode()
        self._parser: ClientProtocol | None = None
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
        if self.answered.done():
            self.early += data
        elif self._parser is not None or not self._accept(data):
            self._parse_fully(data)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.answered.done():
            return
        if isinstance(exc, ssl.SSLError):
            self.error = exc
            self.answered.set_result(None)
        else:
            self._ensure_parser().receive_eof()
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
        if self._parser is None:  # simple servers refuse in HTTP/1.0, which the parser cannot read
            data = re.sub(rb"\AHTTP/1\.0 (?=[2-5])", b"HTTP/1.1 ", data)
        lines = iter(data.splitlines(keepends=True))
        while not self.answered.done() and (line := next(lines, None)):
            self._ensure_parser().receive_data(line)
            self._read_parser_result()
        self.early = b"".join(lines)

    def _ensure_parser(self) -> ClientProtocol:
        if self._parser is None:
            self._parser = ClientProtocol(parse_uri(self._url), logger=SILENT_LOGGER)
            self._parser.key = self._key
        return self._parser

    def _read_parser_result(self) -> None:
        parser = self._ensure_parser()
        self.error, events = parser.handshake_exc, parser.events_received()
        cause: BaseException | None = self.error
        while cause is not None:  # a traceback would keep the whole connection alive
            cause = cause.with_traceback(None).__cause__
        if events and isinstance(events[0], Response):
            self.headers = _headers_of(events[0])
        if events or self.error:
            self.answered.set_result(None)


def _headers_of(response: Response) -> dict[str, str]:
    return {name.lower(): value for name, value in response.headers.raw_items()}
