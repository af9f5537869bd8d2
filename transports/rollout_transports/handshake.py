"""Opening a WebSocket: `websockets` does TCP, proxies, TLS and the upgrade, then hands it over."""

import asyncio
import logging
import ssl
from collections.abc import Mapping
from typing import NamedTuple

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.http11 import Response

from .endpoint import Endpoint, address_of, headers_of
from .failures import rejected, unreachable
from .proxy import proxy_for

# At debug level websockets logs request headers, so it gets a logger that is attached to nothing.
SILENT = logging.Logger("rollout.websockets", logging.CRITICAL + 1)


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
    address = address_of(endpoint)
    try:
        connection = await _NoRedirects(
            address.url("/ws", scheme="ws", query=query),
            additional_headers={**headers_of(endpoint), **(headers or {})},
            ssl=tls,
            proxy=proxy_for(endpoint),
            open_timeout=timeout,
            ping_interval=None,
            compression=None,  # zlib state would be most of a session's memory
            logger=SILENT,
            create_connection=_Upgrade,
        )
    except InvalidStatus as error:
        status, told = error.response.status_code, _headers_of(error.response)
        raise rejected(endpoint, status, told, upgrading=True) from None
    except (OSError, WebSocketException) as error:
        raise unreachable(endpoint, error) from None
    assert isinstance(connection, _Upgrade) and connection.response
    return Upgraded(connection.transport, connection.early, _headers_of(connection.response))


def _headers_of(response: Response) -> dict[str, str]:
    return {name.lower(): value for name, value in response.headers.raw_items()}
