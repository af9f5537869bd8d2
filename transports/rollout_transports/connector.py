"""`Connector`: opens and closes the links to one endpoint, and owns what they share."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import anyio

from .concurrency import TaskOwner
from .endpoint import Endpoint, tls_context
from .errors import EnvError, LinkLost, ProtocolError, RolloutError, ServerFull
from .failures import WITHOUT_WEBSOCKET
from .handshake import upgrade
from .http_link import HttpLink
from .http_peer import ONE_ENV, HttpPeer, describe_peer, has_stock_routes
from .link import Answer, Link, LinkSettings
from .messages import decode
from .websocket import WebSocketLink
from .wire.openapi import Api
from .wire.routes import Request, Routes
from .wire.shape import Wire

if TYPE_CHECKING:
    from .http_client import HttpClient

_READ_BUFFER = 256 * 1024
_INVALID_PARAMS = -32602  # the JSON-RPC code that openenv gives for an unknown session


class Connector:
    """Opens links over WebSocket or HTTP, and finds out at first contact which to use.

    Subclasses add sessions that survive a dropped socket. The owner must call `aclose`.
    """

    def __init__(self, endpoint: Endpoint, settings: LinkSettings) -> None:
        self.endpoint = endpoint
        self.settings = settings
        self.links: set[Link] = set()
        """The links that are open now."""
        self._tls = tls_context(endpoint)
        self._buffer = memoryview(bytearray(_READ_BUFFER))
        self.tasks = TaskOwner()
        self._handshake_headers: dict[str, str] = {}
        self._opening = 0
        self._http: HttpClient | None = None
        self._health: asyncio.Task[bool] | None = None
        self._server: HttpPeer | None = None
        self._learning = asyncio.Lock()
        self._proven: WeakSet[Link] = WeakSet()

    @property
    def http(self) -> "HttpClient":
        if self._http is None:
            from .http_client import HttpClient  # aiohttp would double our import time

            self._http = HttpClient(self.endpoint, self.settings)
        return self._http

    @property
    def one_at_a_time(self) -> str | None:
        """Why concurrent sessions would share one env, or `None` if they would not."""
        if self.settings.transport == "http":
            return self._server.one_at_a_time if self._server else None
        return ONE_ENV if self.settings.dialect.wire.session == "global" else None

    async def open(self) -> Link:
        """Open a link. A full server may accept it too, so call `prove` to be sure of a slot.

        Raises `ConnectFailed`, `AuthFailed` or `ProtocolError` if the server cannot be used, and
        `ServerFull` if it has no room.
        """
        self._require_room()
        if self.settings.transport != "http":
            self._opening += 1
            try:
                dial = self._open_socket if self.settings.transport else self._first_contact
                if socket := await dial():
                    return socket
            finally:
                self._opening -= 1
        await self.http.require_up()
        server = await self.http_server()
        await server.wait_for_abandoned()
        self._require_room()
        link = HttpLink(server)
        link.probe = self._probe
        return link

    async def learn(self) -> None:
        """Make first contact, to find out the transport and `one_at_a_time`."""
        if self.settings.transport is None:
            with suppress(ServerFull):
                if link := await self._first_contact():
                    await self.close(link)
        if self.settings.transport == "http":
            await self.http_server()

    async def http_server(self) -> HttpPeer:
        """Return what is known of the server's HTTP routes, learning it on the first call."""
        async with self._learning:
            if self._server is None:
                self.http.settings, api = self.settings, await self.api()
                self._server = await describe_peer(self.http, api, self.links, self.tasks)
        return self._server

    async def settle(self) -> None:
        """Wait for abandoned requests, which could otherwise land in a later episode."""
        if self._server is not None:
            await self._server.wait_for_abandoned()

    async def _first_contact(self) -> Link | None:
        """Choose the transport, and return the WebSocket link that was opened, or `None` for HTTP.

        The order of preference is OpenEnv's own frames, custom HTTP routes, and any other `/ws`.
        """
        try:
            link = await self._open_socket()
        except RolloutError as refusal:
            if refusal.status in WITHOUT_WEBSOCKET and await self._choose_http():
                return None
            raise
        try:
            is_standard = True
            if self.settings.dialect.refuses_when_full:
                is_standard = (
                    _answers_like_openenv(*await link.exchange("state")) or link.server_times_steps
                )
                self._proven.add(link)
            if self.settings.transport == "http" or (not is_standard and await self._choose_http()):
                link.abort()
                return None
            if not isinstance(link.error, LinkLost):  # a cut shows nothing
                self.settings = replace(self.settings, transport="ws")
            if link.error is not None:
                raise link.error
        except BaseException:
            link.abort()
            raise
        return link

    async def _choose_http(self) -> bool:
        """Change to HTTP if the server has routes of its own that can carry an episode."""
        async with self._learning:
            has_routes = self.settings.transport is None and await self._has_custom_routes()
            if has_routes and self.settings.transport is None:  # a socket may have won meanwhile
                dialect = self.settings.dialect.for_http()
                self.settings = replace(self.settings, transport="http", dialect=dialect)
        return self.settings.transport == "http"

    async def _has_custom_routes(self) -> bool:
        if (api := await self.api()).paths:
            return bool(api.find("step", "POST")) and not Routes(Wire(), api).is_stock
        with anyio.move_on_after(self.settings.connect_timeout), suppress(RolloutError):
            asked = await self.http.send(Request("OPTIONS", "/step"))  # which takes no step
            allows = asked.status in (405, 501) or "POST" in asked.headers.get("allow", "")
            if allows or await self.http.fetch_json("/state"):
                return not await has_stock_routes(self.http)
        return False

    def _require_room(self) -> None:
        if (why := self.one_at_a_time) and (self.links or (self._opening and not self._server)):
            raise ServerFull(why, capacity=1, endpoint=self.endpoint.url)

    async def prove(self, link: Link) -> None:
        """Return once the server has given the link an env; raise `ServerFull` if it will not."""
        if link in self._proven or isinstance(link, HttpLink):  # HTTP servers keep no slots
            return
        if self.settings.dialect.refuses_when_full:
            try:
                await link.request("state")
            except EnvError:
                if link.error is not None:  # otherwise the env just has no state before a reset
                    raise

    async def open_proven(self) -> Link:
        """Open a link and `prove` it. If that fails or is cancelled, the link is aborted."""
        link = await self.open()
        try:
            await self.prove(link)
        except BaseException:
            link.abort()
            raise
        return link

    async def reattach(self, link: Link) -> Link | None:
        """Return a new link to a dropped link's env instance, or `None` if it was not kept."""
        return None

    async def close(self, link: Link) -> None:
        """Close a link and free its slot on the server. Never raises."""
        await link.aclose()

    async def schema(self) -> dict[str, Any] | None:
        """Return the server's `/schema`, with the action's from `/openapi.json` if need be."""
        if self.settings.transport is None and await self._has_custom_routes():
            await self.learn()
        served = await self.http.fetch_optional("/schema")
        action = served.get("action") if served else None
        if isinstance(action, dict) and action.keys() & {"properties", "oneOf", "anyOf", "$ref"}:
            if self.settings.transport != "http":
                return served
        elif served and "action" in served:  # in some form of the author's own
            served = {name: each for name, each in served.items() if name != "action"}
        declared = Routes(self.settings.dialect.wire, await self.api()).action_schema()
        return {**(served or {}), "action": declared} if declared else served

    async def api(self) -> Api:
        """Fetch `/openapi.json`, which for a URL with a path may be at the root of the host."""
        prefix, timeout = self.endpoint.address.prefix, self.settings.connect_timeout
        for root in dict.fromkeys(["", prefix]):
            with suppress(ProtocolError):
                reply = await self.http.fetch("/openapi.json", timeout=timeout, at_root=bool(root))
                if reply.status in (408, 429, 502, 503, 504):
                    raise self.http.rejection(reply)
                if reply.status == 200:
                    return Api(decode(reply.body), root)
        return Api()

    async def denies_session(self, rpc: bytes, timeout: float | None = None) -> bool:
        """Return whether openenv's `/mcp` says that it has no session with the id in `rpc`."""
        error = (await self.http.fetch_json("/mcp", rpc, timeout=timeout)).get("error")
        return isinstance(error, dict) and error.get("code") == _INVALID_PARAMS

    async def is_up(self) -> bool:
        """Return whether the server itself answers. Concurrent callers share one request."""
        if self._health is None or self._health.done():
            self._health = self.tasks.spawn(self._check_health())
        await asyncio.wait([health := self._health])
        return not health.cancelled() and health.result()

    async def _check_health(self, tries: int = 2) -> bool:
        try:
            await self.http.fetch_json("/health", timeout=self.settings.connect_timeout)
        except LinkLost:  # perhaps only a kept connection had gone stale
            return tries > 1 and await self._check_health(tries - 1)
        except RolloutError as error:
            return isinstance(error, ProtocolError) or 0 < (error.status or 0) < 500
        return True

    def _probe(self, on_alive: Callable[[], None]) -> None:
        async def ask() -> None:
            if await self.is_up():
                on_alive()

        self.tasks.spawn(ask())

    async def aclose(self) -> None:
        for link in list(self.links):
            link.abort()
        await self.tasks.aclose()
        if self._http is not None:
            await self._http.aclose()
        await asyncio.sleep(0)  # aborted transports close their sockets in the next turn

    async def _open_socket(self, query: str = "", headers: dict[str, str] | None = None) -> Link:
        headers = self._handshake_headers | (headers or {})
        timeout = self.settings.connect_timeout
        opened = await upgrade(self.endpoint, self._tls, timeout, query, headers)
        try:
            link = self._new_link(opened.headers)
        except RolloutError:
            opened.transport.abort()
            raise
        link.probe = self._probe
        link.adopt(opened.transport, opened.early)
        return link

    def _new_link(self, headers: dict[str, str]) -> WebSocketLink:
        """Return the link for a server that answered the handshake with these `headers`."""
        return WebSocketLink(self.endpoint, self.settings, self.links, self._buffer)


def _answers_like_openenv(answer: Answer, raw: bytes) -> bool:
    if isinstance(answer, EnvError):
        return answer.code != "UNKNOWN"
    if isinstance(answer, dict):
        return decode(raw).keys() == {"type", "data"}
    return isinstance(answer, ServerFull)
