"""Opening a WebSocket: TCP, TLS and the upgrade, directly or through a proxy."""

import asyncio
import ssl
from collections.abc import Mapping
from typing import NamedTuple

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from .address import Address
from .direct_upgrade import SILENT, DirectUpgrade, headers_in
from .endpoint import Endpoint
from .failures import rejected, unreachable
from .proxy import proxy_for
from .tls import TlsTransport


class Upgraded(NamedTuple):
    transport: asyncio.Transport
    early: bytes
    """What has been read from it already."""
    headers: dict[str, str]


class _Upgrade(ClientConnection):
    """Stops reading at the end of the HTTP response, since a refusal can follow it at once."""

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
    """Adopt the transport before the next await."""
    address, sent = endpoint.address, {**endpoint.request_headers(), **(headers or {})}
    try:
        if proxy := proxy_for(endpoint):
            return await _through(
                proxy, address.url("/ws", scheme="ws", query=query), sent, tls, timeout
            )
        return await _directly(address, query, sent, tls, timeout)
    except InvalidStatus as error:
        status, told = error.response.status_code, headers_in(error.response)
        raise rejected(endpoint, status, told, upgrading=True) from None
    except (OSError, WebSocketException) as error:
        raise unreachable(endpoint, error) from None


async def _directly(
    address: Address,
    query: str,
    headers: Mapping[str, str],
    tls: ssl.SSLContext | None,
    timeout: float,
) -> Upgraded:
    asking, transport = DirectUpgrade(address, query, headers), None
    try:
        async with asyncio.timeout(timeout):
            transport = await _connect(asking, address, tls)
            await asking.answered
        if asking.error is not None:
            raise asking.error
    except BaseException as error:
        if transport is not None:
            transport.abort()
            del transport  # the error keeps this frame, and a retry the error, until a collection
        if isinstance(error, TimeoutError):
            raise TimeoutError("timed out during opening handshake") from error
        raise
    return Upgraded(transport, asking.early, asking.headers)


async def _connect(
    protocol: asyncio.BufferedProtocol, address: Address, tls: ssl.SSLContext | None
) -> asyncio.Transport:
    tcp, reader = await asyncio.get_running_loop().create_connection(
        lambda: TlsTransport(protocol, tls, address.host) if tls else protocol,
        address.host,
        address.port,
    )
    return reader if isinstance(reader, TlsTransport) else tcp


async def _through(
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
        logger=SILENT,
        create_connection=_Upgrade,
    )
    assert isinstance(connection, _Upgrade) and connection.response
    return Upgraded(connection.transport, connection.early, headers_in(connection.response))
