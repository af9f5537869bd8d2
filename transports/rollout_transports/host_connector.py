"""Links that may turn out to be to our own host, where a session can outlive its socket."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import anyio

from . import hosting
from .backoff import Backoff
from .concurrency import side_by_side
from .connector import Connector
from .endpoint import Endpoint
from .errors import LinkLost, RolloutError, is_transient
from .handshake import upgrade
from .link import Link, LinkSettings
from .messages import Kind, decode, encode
from .websocket import WebSocketLink
from .wire.routes import Request

_NEWS = tuple(b'{"%b"' % key.encode() for key in (hosting.CAUTIONS, hosting.WIRE))
_UNASKED = 0.25  # seconds before a dropped session is got back, if no request wants it sooner
_MOST_ENDS = 32
_TO_END = 10


class Deal(NamedTuple):
    """Which problem our host is to deal, if its env counts resets."""

    number: int
    series: str
    """The resets that it is counted among. Those of other jobs may have other arguments."""


def new_series() -> str:
    return secrets.token_hex(6)


class HostLink(WebSocketLink):
    server_keeps_time = True
    capacity: int | None = None
    """The most sessions that the host holds."""
    name: str | None = None
    """What the host keeps the session under, if it does. Anyone who knows it can take it."""
    grace = 0.0
    replies = 0
    disk: str | None = None
    """How the host keeps an episode's files private."""
    reuses = False
    """Whether one process plays all of the session's episodes."""
    deal: Deal | None = None
    """Of the next reset, as are the two below. `hosting` says what they mean."""
    anew = True
    entropy: str | None = None
    on_drop: Callable[[], None] | None = None
    _told: dict[str, str] = {}  # noqa: RUF012  # it is replaced, never changed
    _wire: dict[str, str] = {}  # noqa: RUF012

    @property
    def cautions(self) -> dict[str, str]:
        return dict(self._told)

    @property
    def wire(self) -> dict[str, str]:
        return self._wire or super().wire

    def follow(self, dropped: "HostLink") -> None:
        self.replies = dropped.replies
        self.inherit_cautions(dropped)

    def inherit_cautions(self, parent: "HostLink") -> None:
        self._told, self._wire = parent._told, parent._wire

    def _write(self, kind: Kind, body: bytes) -> None:
        message = self.dialect.frame(kind, body)
        if kind == "reset":
            start: dict[str, object] = {hosting.ANEW: self.anew, hosting.ENTROPY: self.entropy}
            if self.deal:
                start |= {hosting.DEAL: self.deal.number, hosting.SERIES: self.deal.series}
            message = b"%b,%b" % (message[:-1], encode(start)[1:])
        self._send_request(message)

    def _receive(self, raw: bytes) -> None:
        self.replies += 1
        if self._kind == "reset":
            self._told = {}
        if raw.startswith(_NEWS):
            with suppress(RolloutError, AttributeError):  # which parsing it will report
                frame = decode(raw)
                self._told = _texts(frame.get(hosting.CAUTIONS, self._told))
                self._wire = _texts(frame.get(hosting.WIRE, self._wire))
        Link._receive(self, raw)

    def _disconnect(self) -> None:
        super()._disconnect()
        if self.on_drop is not None and isinstance(self.error, LinkLost):
            self.on_drop()


def _texts(told: dict[str, object]) -> dict[str, str]:
    return {key: str(value) for key, value in told.items()}


def is_kept(link: Link) -> bool:
    return isinstance(link, HostLink) and link.name is not None


class HostConnector(Connector):
    """With a `retry`, it asks a host to keep its sessions, and gets them back within that."""

    def __init__(
        self,
        endpoint: Endpoint,
        settings: LinkSettings,
        retry: Backoff | None,
        *,
        reuse: bool = False,
    ) -> None:
        super().__init__(endpoint, settings)
        self._retry = retry
        self._asking = {hosting.STEP_TIMEOUT: f"{settings.reply_timeout:g}"}
        self._asking |= {hosting.KEEP: "1"} if retry else {}
        self._asking |= {hosting.REUSE: "1"} if reuse else {}
        self._returns: dict[Link, tuple[asyncio.Task[HostLink | None], asyncio.Event]] = {}
        self._unended: set[str] = set()
        self._ends = asyncio.Semaphore(_MOST_ENDS)

    async def prove(self, link: Link) -> None:
        await super().prove(link)
        self._look_after(link)

    async def reattach(self, link: Link) -> Link | None:
        """The new link may have dropped as well by now."""
        if link not in self._returns:
            return None
        returning, wanted = self._returns[link]
        wanted.set()
        await asyncio.wait([returning])
        if fresh := None if returning.cancelled() else returning.result():
            del self._returns[link]
        return fresh

    async def claim(self, name: str, parent: HostLink) -> Link | None:
        """A link to a clone that the host has just made."""
        link = None
        try:
            link = await self._dial_patiently(name, None, parent.grace)
        finally:
            if link is None:
                self._unended.add(name)
                self.tasks.spawn(self._end(name, _TO_END))
        if link:
            link.inherit_cautions(parent)
        return link

    async def close(self, link: Link) -> None:
        while link in self._returns:
            returning, _ = self._returns.pop(link)
            returning.cancel()
            await asyncio.wait([returning])
            link = (not returning.cancelled() and returning.result()) or link
        if not (isinstance(link, HostLink) and link.name):
            return await link.aclose()
        link.on_drop, was_open = None, link.error is None
        await link.aclose()
        if was_open and getattr(link.error, "close_code", None) == 1000:
            self._unended.discard(link.name)
        else:  # behind, so that a host which is down holds up nobody
            self.tasks.spawn(self._end(link.name, _TO_END))

    async def aclose(self) -> None:
        try:
            for link in self.links:
                if isinstance(link, HostLink):
                    link.on_drop = None
            await self.tasks.aclose()
            with anyio.move_on_after(self.settings.connect_timeout):
                await side_by_side(self._end(name, 0) for name in list(self._unended))
        finally:
            await super().aclose()

    async def _open_socket(self, query: str = "") -> Link:
        return await self._dial({})

    async def _dial(self, headers: dict[str, str]) -> WebSocketLink:
        headers = self._asking | headers
        opened = await upgrade(
            self.endpoint, self._tls, self.settings.connect_timeout, headers=headers
        )
        if hosting.HOST not in opened.headers:
            plain = self._new_link(WebSocketLink)
            # A gateway answers pings while it recovers, and only it knows whose delay that is.
            plain.server_keeps_time = hosting.STEP_TIMEOUT in opened.headers
            return self._adopt(plain, opened)
        link = self._new_link(HostLink)
        link.disk, link.reuses = opened.headers.get(hosting.DISK), hosting.REUSE in opened.headers
        with suppress(KeyError, ValueError):
            link.capacity = max(int(opened.headers[hosting.HOST]), 1)
            link.grace = float(opened.headers[hosting.KEEP])
            link.name = opened.headers[hosting.SESSION] if self._retry else None
        return self._adopt(link, opened)

    def _look_after(self, link: Link) -> None:
        if isinstance(link, HostLink) and link.name:
            self._unended.add(link.name)
            link.on_drop = partial(self._start_return, link)
            if isinstance(link.error, LinkLost):
                link.on_drop()

    def _start_return(self, link: HostLink) -> None:
        """Unasked too, since a policy may think for longer than the host would wait."""

        async def come_back() -> HostLink | None:
            assert link.name is not None
            with anyio.move_on_after(_UNASKED):
                await wanted.wait()
            return await self._dial_patiently(link.name, link, link.grace)

        wanted = asyncio.Event()
        self._returns[link] = self.tasks.spawn(come_back()), wanted

    async def _dial_patiently(
        self, name: str, dropped: HostLink | None, grace: float
    ) -> HostLink | None:
        headers = {hosting.SESSION: name, hosting.REPLIES: str(dropped.replies if dropped else 0)}
        retry = self._retry or Backoff(0.05, 1, _TO_END)
        retry = replace(retry, deadline=min(retry.deadline, grace or retry.deadline))
        try:
            link = await retry.retry(
                partial(self._dial, headers),
                # The sessions of a host that we launched have died with it.
                when=lambda error: is_transient(error) and self.endpoint.life.is_up,
            )
        except RolloutError:
            return None
        if not isinstance(link, HostLink):  # another server has taken its address
            link.abort()
            return None
        if dropped:
            link.follow(dropped)
        self._look_after(link)
        return link

    async def _end(self, name: str, patience: float) -> None:
        async def attempt() -> None:
            async with self._ends:
                with anyio.move_on_after(self.settings.connect_timeout):
                    await self.http.send(Request("DELETE", "/ws", headers={hosting.SESSION: name}))

        with suppress(RolloutError):  # the host ends it by itself, after its grace
            await Backoff(0.05, 1, patience).retry(attempt, when=is_transient)
        self._unended.discard(name)
