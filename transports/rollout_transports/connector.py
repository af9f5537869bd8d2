"""Opens and closes the links to one endpoint, and owns what they share."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from .concurrency import TaskOwner
from .endpoint import Endpoint, address_of, tls_context
from .errors import ConnectFailed, EnvError, LinkLost, ProtocolError, RolloutError, ServerFull
from .handshake import Upgraded, upgrade
from .link import Link, LinkSettings
from .messages import decode
from .websocket import WebSocketLink
from .wire.openapi import Api
from .wire.routes import Routes

if TYPE_CHECKING:
    from .http_client import HttpClient

L = TypeVar("L", bound=WebSocketLink)

ONE_ENV = "the server keeps one env for all its callers"
_READ_BUFFER = 256 * 1024


class Connector:
    """Plain WebSocket sessions. The attach and HTTP connectors change how a link is made."""

    def __init__(self, endpoint: Endpoint, settings: LinkSettings) -> None:
        self.endpoint = endpoint
        self.settings = settings
        self.links: set[Link] = set()
        """The links that are open now."""
        self._tls = tls_context(endpoint)
        self._buffer = memoryview(bytearray(_READ_BUFFER))
        self.tasks = TaskOwner()
        self._opening = 0
        self._http: HttpClient | None = None
        self._health: asyncio.Task[bool] | None = None

    @property
    def http(self) -> "HttpClient":
        if self._http is None:
            from .http_client import HttpClient  # aiohttp would double our import time

            self._http = HttpClient(self.endpoint, self.settings)
        return self._http

    @property
    def one_at_a_time(self) -> str | None:
        """Why sessions side by side would mix, if they would."""
        return ONE_ENV if self.settings.dialect.wire.session == "global" else None

    async def open(self) -> Link:
        """A new link. A full server accepts it too: only a first reply proves a slot."""
        self._require_room()
        self._opening += 1
        try:
            return await self._open_socket()
        finally:
            self._opening -= 1

    async def learn(self) -> object:
        """Find out what `one_at_a_time` depends on."""

    async def settle(self) -> None:
        """Wait for requests that were abandoned, and could land in somebody's next episode."""

    def _require_room(self) -> None:
        if (why := self.one_at_a_time) and (self.links or self._opening):
            raise ServerFull(why, capacity=1, endpoint=self.endpoint.url)

    async def prove(self, link: Link) -> None:
        """Return once the server has given the link an env; raise `ServerFull` if it will not."""
        if self.settings.dialect.refuses_when_full:
            try:
                await link.request("state")
            except EnvError:
                if link.error is not None:  # otherwise the env just has no state before a reset
                    raise

    async def reattach(self, link: Link) -> Link | None:
        """A new link to the env instance behind a dropped one, where the server keeps it."""
        return None

    async def close(self, link: Link) -> None:
        """Close a link and free its slot on the server. Never raises."""
        await link.aclose()

    async def schema(self) -> dict[str, Any] | None:
        """The server's `/schema`, or else what its `/openapi.json` says of the action."""
        served = None
        try:
            served = await self.http.fetch_json("/schema")
        except ProtocolError:
            pass
        except ConnectFailed as error:
            if error.status != 500:
                raise
        action = served.get("action") if served else None
        if isinstance(action, dict) and action.keys() & {"properties", "oneOf", "anyOf", "$ref"}:
            if self.settings.transport == "ws":
                return served
        elif served and "action" in served:  # in some form of the author's own
            served = {name: each for name, each in served.items() if name != "action"}
        declared = Routes(self.settings.dialect.wire, await self.api()).action_schema()
        return {**(served or {}), "action": declared} if declared else served

    async def api(self) -> Api:
        """Its `/openapi.json`. Routes under a prefix may be described at the host's root."""
        prefix, timeout = address_of(self.endpoint).prefix, self.settings.connect_timeout
        for root in dict.fromkeys(["", prefix]):
            with suppress(ProtocolError):
                reply = await self.http.fetch_within("/openapi.json", timeout, at_root=bool(root))
                if reply.status in (408, 429, 502, 503, 504):
                    raise self.http.rejection(reply)
                if reply.status == 200:
                    return Api(decode(reply.body), root)
        return Api()

    async def is_up(self) -> bool:
        """Whether anything but a gateway answers at the address. Callers at once share one try."""
        if self._health is None or self._health.done():
            self._health = self.tasks.spawn(self._answers())
        await asyncio.wait([health := self._health])
        return not health.cancelled() and health.result()

    async def _answers(self, tries: int = 2) -> bool:
        try:
            await self.http.fetch_json("/health", timeout=self.settings.connect_timeout)
        except LinkLost:  # perhaps only a kept connection had gone stale
            return tries > 1 and await self._answers(tries - 1)
        except RolloutError as error:
            return error.status < 500 if error.status else isinstance(error, ProtocolError)
        return True

    def _probe(self, heard: Callable[[], None]) -> None:
        async def ask() -> None:
            if await self.is_up():
                heard()

        self.tasks.spawn(ask())

    async def aclose(self) -> None:
        for link in list(self.links):
            link.abort()
        await self.tasks.aclose()
        if self._http is not None:
            await self._http.aclose()
        await asyncio.sleep(0)  # aborted transports close their sockets in the next turn

    async def _open_socket(self, query: str = "") -> Link:
        opened = await upgrade(self.endpoint, self._tls, self.settings.connect_timeout, query)
        return self._adopt(self._new_link(WebSocketLink), opened)

    def _new_link(self, kind: type[L]) -> L:
        return kind(self.endpoint, self.settings, self.links, self._buffer)

    def _adopt(self, link: L, opened: Upgraded) -> L:
        link.probe = self._probe
        link.adopt(opened.transport, opened.early)
        return link
