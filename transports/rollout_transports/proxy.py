"""Finds the proxy that the environment variables name for an address, and tunnels through it."""

import asyncio
import base64
import ipaddress
import re
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from websockets.http11 import USER_AGENT

from .address import Address
from .endpoint import Endpoint
from .errors import UsageError

_MAX_RESPONSE_BYTES = 2**16


def proxy_for(endpoint: Endpoint) -> str | None:
    """Return the proxy's URL, or `None` for a direct connection.

    The URL may hold a password, so never show it. Raises `UsageError` if it is not HTTP(S).
    """
    address = endpoint.address
    if address.is_loopback or urllib.request.proxy_bypass(f"{address.host}:{address.port}"):
        return None
    proxies = urllib.request.getproxies()
    if _in_a_listed_network(address.host, proxies.get("no", "")):
        return None
    url = proxies.get("https" if address.tls else "http") or proxies.get("all")
    if not url:
        return None
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc}"
    raise UsageError(
        "the proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY is not of the form http(s)://host:port; "
        "fix it, or list this host in NO_PROXY",
        endpoint=endpoint.url,
    )


async def open_tunnel(
    make_protocol: Callable[[], asyncio.BufferedProtocol], address: Address, proxy: str
) -> tuple[asyncio.Transport, asyncio.BufferedProtocol]:
    """Do as `loop.create_connection` does, but through `proxy`. Raise `OSError` if it refuses."""
    parts = urlsplit(proxy)
    host = f"[{address.host}]" if ":" in address.host else address.host
    request = f"CONNECT {host}:{address.port} HTTP/1.1\r\nHost: {address.authority}\r\n"
    if parts.username is not None:
        login = unquote(f"{parts.username}:{parts.password or ''}")
        request += f"Proxy-Authorization: Basic {base64.b64encode(login.encode()).decode()}\r\n"
    tls = parts.scheme == "https"
    transport, response = await asyncio.get_running_loop().create_connection(
        _ProxyResponse, str(parts.hostname), parts.port or (443 if tls else 80), ssl=tls or None
    )
    try:
        transport.write(f"{request}User-Agent: {USER_AGENT}\r\n\r\n".encode())
        await response.ended.wait()
        status = re.match(rb"HTTP/1\.[01] (\d{3})", response.head)
        if status and not status[1].startswith(b"2"):
            raise OSError(f"proxy rejected connection: HTTP {status[1].decode()}")
        if not (status and response.head.endswith(b"\r\n\r\n")) or transport.is_closing():
            raise OSError("the proxy hung up, or did not answer in HTTP")
        transport.set_protocol(protocol := make_protocol())
        protocol.connection_made(transport)
    except BaseException:
        transport.abort()
        raise
    return transport, protocol


class _ProxyResponse(asyncio.Protocol):
    """Reads a proxy's response to CONNECT, up to the end of its headers."""

    def __init__(self) -> None:
        self.head = b""
        self.ended = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.head += data
        if b"\r\n\r\n" in self.head or len(self.head) > _MAX_RESPONSE_BYTES:
            self.ended.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set()


def _in_a_listed_network(host: str, listed: str) -> bool:
    """Match `host` against networks such as `10.0.0.0/8`, as curl does and `urllib` does not."""
    for entry in listed.split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return False
