"""Sends HTTP requests to one endpoint, and raises typed errors. No redirect leads elsewhere."""

import math
import select
import socket
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import urljoin, urlsplit
from weakref import WeakSet

import aiohttp
import anyio

from .endpoint import Endpoint, tls_context
from .errors import ConnectFailed, LinkLost, ProtocolError, RolloutError, StepTimeout
from .failures import rejected, unreachable
from .link import LinkSettings
from .messages import Response, decode, reply_too_big
from .proxy import proxy_for
from .wire.routes import Request

_POLL_PAUSE = 0.1
_REUSE_WITHIN = 4  # uvicorn hangs up after 5 idle seconds, and a request must not race with that
_KEEPALIVE_PROBES = 3


class _Response(aiohttp.ClientResponse):
    """A response that retires its connection after a 500, which uvicorn closes unannounced."""

    async def start(self, connection: aiohttp.connector.Connection) -> aiohttp.ClientResponse:
        protocol = connection.protocol
        await super().start(connection)
        if self.status == 500 and protocol is not None:
            # A short reply has been read whole by now, and its connection is already idle.
            protocol.force_close() if self.connection else protocol.close()
        return self


class _Connector(aiohttp.TCPConnector):
    """Passes over an idle connection that was closed too lately for the event loop to know.

    A request on it would be lost, and could not be told from one that the server had begun.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._used: WeakSet[Any] = WeakSet()

    async def connect(self, *args: Any, **kwargs: Any) -> aiohttp.connector.Connection:
        connection = await super().connect(*args, **kwargs)
        while connection.protocol in self._used and _is_closed(connection):
            connection.close()
            connection = await super().connect(*args, **kwargs)
        self._used.add(connection.protocol)
        return connection


def _is_closed(connection: aiohttp.connector.Connection) -> bool:
    """Return whether an idle connection has something to read, which can only be its end."""
    sock: Any = connection.transport and connection.transport.get_extra_info("socket")
    if sock is None or sock.fileno() < 0:
        return True
    if not hasattr(select, "poll"):  # Windows, whose select takes any descriptor
        return bool(select.select([sock], [], [], 0)[0])
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    return bool(poller.poll(0))


def _keepalive_socket(settings: LinkSettings, address: aiohttp.AddrInfoType) -> socket.socket:
    """Create a socket with TCP keepalive, or a silently dropped one would look like a hung env."""
    sock = socket.socket(*address[:3])
    if settings.keepalive:
        # Late, since Linux also gives up on a busy server that is this slow to read a request.
        seconds = min(settings.reply_timeout * 0.75, 3600)
        gap = max(int(min(settings.keepalive, seconds) / (_KEEPALIVE_PROBES + 1)), 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in {
            "TCP_KEEPIDLE": gap,
            "TCP_KEEPINTVL": gap,
            "TCP_KEEPCNT": _KEEPALIVE_PROBES,
            "TCP_USER_TIMEOUT": int(max(seconds, 2) * 1000),
        }.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return sock


class HttpClient:
    """A pool of HTTP connections to one endpoint, with its credentials, proxy and limits."""

    def __init__(self, endpoint: Endpoint, settings: LinkSettings) -> None:
        self.endpoint = endpoint
        self.settings = settings
        self._address = endpoint.address
        proxy = proxy_for(endpoint)  # trust_env would also send passwords from ~/.netrc
        self._session = aiohttp.ClientSession(
            connector=_Connector(
                limit=0,
                ssl=tls_context(endpoint) or True,
                keepalive_timeout=_REUSE_WITHIN,
                socket_factory=partial(_keepalive_socket, settings),
            ),
            proxy=proxy,
            timeout=aiohttp.ClientTimeout(connect=settings.connect_timeout),
            response_class=_Response,
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def fetch(
        self, path: str, body: bytes | None = None, timeout: float = math.inf, at_root: bool = False
    ) -> Response:
        """Send a GET, or a POST if there is a `body`. Raise `StepTimeout` after `timeout`."""
        with anyio.move_on_after(timeout):
            request = Request("GET" if body is None else "POST", path, body)
            return await self.send(request, at_root=at_root)
        raise StepTimeout(
            f"no reply to {path} within {timeout:g} s; check the server's log",
            endpoint=self.endpoint.url,
        )

    async def send(self, request: Request, *, at_root: bool = False) -> Response:
        """Send `request` and return the response, whatever its status. The caller bounds the wait.

        With `at_root`, the endpoint's path prefix is left out.

        Raises:
            ConnectFailed: Nothing was sent.
            LinkLost: The connection broke, so the request may or may not have run.
            ProtocolError: The response is over the size limit.
        """
        address = replace(self._address, prefix="") if at_root else self._address
        url = address.url(request.path, query=request.query)
        response = await self._send(request, url)
        while following := _result_url(url, response):
            try:
                response = await self._send(replace(request, method="GET", body=None), following)
                if response.status == 429:
                    raise self.rejection(response)
            except ConnectFailed as error:  # but the request itself is running
                raise LinkLost(error.message, sent=True, endpoint=error.endpoint) from None
            if response.status == 303:
                await anyio.sleep(_POLL_PAUSE)
        return response

    async def require_up(self) -> bool:
        """Raise unless the server itself answers `/health`. Return whether it has that route."""
        response = await self.fetch("/health", timeout=self.settings.connect_timeout)
        if response.status not in (200, 204, 404, 405, 501):
            raise self.rejection(response)
        return response.status != 404

    async def _send(self, request: Request, url: str) -> Response:
        # Given with each request, since aiohttp shows a session's headers to the proxy as well.
        own = self.endpoint.request_headers()
        if "content-type" not in map(str.lower, own):
            own["Content-Type"] = "application/json"
        headers, path = {**own, **(request.headers or {})}, request.path
        if "Cookie" in own and "Cookie" in (request.headers or ()):
            headers["Cookie"] = f"{own['Cookie']}; {headers['Cookie']}"
        try:
            async with self._session.request(
                request.method, url, data=request.body, headers=headers, allow_redirects=False
            ) as reply:
                named = {name.lower(): value for name, value in reply.headers.items()}
                given = reply.headers.getall("Set-Cookie", ())
                cookies = dict(each.partition(";")[0].partition("=")[::2] for each in given)
                return Response(reply.status, await self._read(reply), named, cookies)
        except aiohttp.ClientConnectorError as error:
            raise unreachable(self.endpoint, error.os_error) from None
        except aiohttp.ClientHttpProxyError as error:
            refusal = OSError(f"proxy rejected connection: HTTP {error.status}")
            raise unreachable(self.endpoint, refusal) from None
        except aiohttp.ConnectionTimeoutError:
            raise unreachable(self.endpoint, TimeoutError("timed out")) from None
        except (aiohttp.ClientError, OSError) as error:
            advice = "; check the port, and http or https" if path == "/health" else ""
            # Only the type is named: these errors quote the request, its headers too.
            raise LinkLost(
                f"the connection broke during {path} ({type(error).__name__}){advice}",
                sent=True,
                endpoint=self.endpoint.url,
            ) from None

    async def fetch_json(
        self, path: str, body: bytes | None = None, *, timeout: float | None = None
    ) -> dict[str, Any]:
        """Return the JSON object of a 200 response, or raise the error for any other."""
        response = await self.fetch(path, body, timeout or self.settings.reply_timeout)
        if response.status != 200:
            raise self.rejection(response)
        try:
            return decode(response.body)
        except ProtocolError as error:
            error.endpoint = self.endpoint.url
            raise

    async def fetch_optional(
        self, path: str, *, timeout: float | None = None
    ) -> dict[str, Any] | None:
        """Return the JSON object at `path`, or `None` if that route is missing or broken."""
        try:
            return await self.fetch_json(path, timeout=timeout)
        except (ProtocolError, ConnectFailed) as error:
            if isinstance(error, ConnectFailed) and error.status != 500:
                raise
            return None

    def rejection(self, response: Response) -> RolloutError:
        """Return the error for a response with an unwanted status."""
        return rejected(self.endpoint, response.status, response.headers)

    async def aclose(self) -> None:
        await self._session.close()

    async def _read(self, reply: aiohttp.ClientResponse) -> bytes:
        body, limit = bytearray(), self.settings.max_reply_bytes
        async for chunk in reply.content.iter_any():
            body += chunk
            if len(body) > limit:
                raise reply_too_big(limit, self.endpoint.url)
        return bytes(body)


def _result_url(url: str, response: Response) -> str | None:
    """Return the URL to poll, for Modal's 303 to a request that takes over 150 s, or `None`."""
    if response.status != 303:
        return None
    with suppress(ValueError):
        target = urljoin(url, response.headers.get("location", ""))
        ours, theirs = urlsplit(url), urlsplit(target)
        if ours[:3] == theirs[:3] and theirs.query not in ("", ours.query):
            return target
    return None
