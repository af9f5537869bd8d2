"""Links to rollout's own host, which keeps a session alive when its socket drops."""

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
from .concurrency import run_concurrently
from .connector import Connector
from .endpoint import Endpoint
from .errors import LinkLost, RolloutError, is_transient
from .link import Link, LinkSettings
from .messages import Kind, decode, encode
from .websocket import WebSocketLink
from .wire.routes import Request

_EXTRA_KEYS = tuple(b'{"%b"' % key.encode() for key in (hosting.CAUTIONS, hosting.WIRE))
_RECONNECT_DELAY = 0.25  # seconds, unless a request needs the session sooner
_MAX_CONCURRENT_ENDS = 32
_END_DEADLINE = 10


class Deal(NamedTuple):
    """The position of a reset, which decides the problem in an env that counts its resets."""

    number: int
    """How many resets of the series come before this one."""
    series: str
    """A name for the resets that are counted together, such as those of one run."""


def new_series() -> str:
    """Return a new random name for a series of resets."""
    return secrets.token_hex(6)


class HostLink(Link):
    """A link to rollout's host, with what the host told us about the session."""

    server_times_steps = True
    capacity: int | None = None
    """The most sessions that the host holds."""
    disk: str | None = None
    """How the host keeps an episode's files private."""
    reuses = False
    """Whether one process plays all of the session's episodes."""
    deal: Deal | None = None
    """Sent with the next reset, as are the two below. `hosting` says what they mean."""
    is_first_reset = True
    entropy: str | None = None
    _cautions: dict[str, str] = {}  # noqa: RUF012  # it is replaced, never changed
    _wire: dict[str, str] = {}  # noqa: RUF012

    @property
    def cautions(self) -> dict[str, str]:
        return dict(self._cautions)

    @property
    def wire(self) -> dict[str, str]:
        return self._wire or super().wire

    def inherit_cautions(self, parent: "HostLink") -> None:
        self._cautions, self._wire = parent._cautions, parent._wire

    def _receive(self, raw: bytes) -> None:
        if self._kind == "reset":
            self._cautions = {}
        if raw.startswith(_EXTRA_KEYS):
            with suppress(RolloutError, AttributeError):  # the parser will report it
                frame = decode(raw)
                self._cautions = _as_strings(frame.get(hosting.CAUTIONS, self._cautions))
                self._wire = _as_strings(frame.get(hosting.WIRE, self._wire))
        Link._receive(self, raw)


class HostSocket(HostLink, WebSocketLink):
    """A `HostLink` with a WebSocket of its own, which the host may keep the session of."""

    name: str | None = None
    """The id of the session, if the host keeps it. Anyone who knows it can take the session."""
    grace = 0.0
    """The seconds for which the host keeps the session after a drop."""
    replies = 0
    """How many replies the session has had, by which the host recognises a resent request."""
    on_drop: Callable[[], None] | None = None

    def _write(self, kind: Kind, body: bytes) -> None:
        message = self.dialect.frame(kind, body)
        if kind == "reset":
            start: dict[str, object] = {
                hosting.ANEW: self.is_first_reset,
                hosting.ENTROPY: self.entropy,
            }
            if self.deal:
                start |= {hosting.DEAL: self.deal.number, hosting.SERIES: self.deal.series}
            message = b"%b,%b" % (message[:-1], encode(start)[1:])
        self._send_request(message)

    def _receive(self, raw: bytes) -> None:
        self.replies += 1
        HostLink._receive(self, raw)

    def _disconnect(self) -> None:
        super()._disconnect()
        if self.on_drop is not None and isinstance(self.error, LinkLost):
            self.on_drop()


def _as_strings(values: dict[str, object]) -> dict[str, str]:
    return {key: str(value) for key, value in values.items()}


def is_kept(link: Link) -> bool:
    """Return whether the link is to a host that keeps its session after a drop."""
    return isinstance(link, HostSocket) and link.name is not None


class HostConnector(Connector):
    """Opens WebSocket links, and uses the extensions of rollout's host if it finds one.

    With `retry`, it asks the host to keep sessions, and reconnects to them within that policy. With
    `reuse`, it asks the host to play all of a session's episodes in one process.
    """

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
        self._handshake_headers = {hosting.STEP_TIMEOUT: f"{settings.reply_timeout:g}"}
        self._handshake_headers |= {hosting.KEEP: "1"} if retry else {}
        self._handshake_headers |= {hosting.REUSE: "1"} if reuse else {}
        self._reconnects: dict[Link, tuple[asyncio.Task[HostSocket | None], asyncio.Event]] = {}
        self._open_sessions: set[str] = set()
        self._end_limit = asyncio.Semaphore(_MAX_CONCURRENT_ENDS)

    async def prove(self, link: Link) -> None:
        await super().prove(link)
        self._reconnect_on_drop(link)

    async def reattach(self, link: Link) -> Link | None:
        """Return the link that replaces a dropped one, or `None`. It may have dropped too."""
        if link not in self._reconnects:
            return None
        reconnecting, wanted = self._reconnects[link]
        wanted.set()
        await asyncio.wait([reconnecting])
        if fresh := None if reconnecting.cancelled() else reconnecting.result():
            del self._reconnects[link]
        return fresh

    async def claim(self, name: str, parent: HostSocket) -> Link | None:
        """Connect to a clone that the host has made. On failure, end it and return `None`."""
        link = None
        try:
            link = await self._dial_session(name, parent, 0)
        finally:
            if link is None:
                self._open_sessions.add(name)
                self.tasks.spawn(self._end_session(name, _END_DEADLINE))
        return link

    async def close(self, link: Link) -> None:
        while link in self._reconnects:
            reconnecting, _ = self._reconnects.pop(link)
            reconnecting.cancel()
            await asyncio.wait([reconnecting])
            link = (not reconnecting.cancelled() and reconnecting.result()) or link
        if not (isinstance(link, HostSocket) and link.name):
            return await link.aclose()
        link.on_drop, was_open = None, link.error is None
        await link.aclose()
        if was_open and getattr(link.error, "close_code", None) == 1000:
            self._open_sessions.discard(link.name)
        else:  # in the background, so that a host which is down holds up nobody
            self.tasks.spawn(self._end_session(link.name, _END_DEADLINE))

    async def aclose(self) -> None:
        try:
            for link in self.links:
                if isinstance(link, HostSocket):
                    link.on_drop = None
            await self.tasks.aclose()
            with anyio.move_on_after(self.settings.connect_timeout):
                await run_concurrently(
                    self._end_session(name, 0) for name in list(self._open_sessions)
                )
        finally:
            await super().aclose()

    def _new_link(self, headers: dict[str, str]) -> WebSocketLink:
        if hosting.HOST not in headers:
            plain = super()._new_link(headers)
            # A gateway answers pings while it recovers, and only it knows whose delay that is.
            plain.server_times_steps = hosting.STEP_TIMEOUT in headers
            return plain
        link = HostSocket(self.endpoint, self.settings, self.links, self._buffer)
        link.disk, link.reuses = headers.get(hosting.DISK), hosting.REUSE in headers
        with suppress(KeyError, ValueError):
            link.capacity = max(int(headers[hosting.HOST]), 1)
            link.grace = float(headers[hosting.KEEP])
            link.name = headers[hosting.SESSION] if self._retry else None
        return link

    def _reconnect_on_drop(self, link: Link) -> None:
        if isinstance(link, HostSocket) and link.name:
            self._open_sessions.add(link.name)
            link.on_drop = partial(self._start_reconnect, link)
            if isinstance(link.error, LinkLost):
                link.on_drop()

    def _start_reconnect(self, link: HostSocket) -> None:
        """Reconnect in the background, since a policy may think for longer than the host waits."""

        async def reconnect() -> HostSocket | None:
            assert link.name is not None
            with anyio.move_on_after(_RECONNECT_DELAY):
                await wanted.wait()
            return await self._dial_session(link.name, link, link.replies)

        wanted = asyncio.Event()
        self._reconnects[link] = self.tasks.spawn(reconnect()), wanted

    async def _dial_session(self, name: str, source: HostSocket, replies: int) -> HostSocket | None:
        """Connect to a kept session, which is that of `source` or a clone of it."""
        headers = {hosting.SESSION: name, hosting.REPLIES: str(replies)}
        retry = self._retry or Backoff(0.05, 1, _END_DEADLINE)
        retry = replace(retry, deadline=min(retry.deadline, source.grace or retry.deadline))
        try:
            link = await retry.retry(
                partial(self._open_socket, headers=headers),
                # The sessions of a host that we launched have died with it.
                when=lambda error: is_transient(error) and self.endpoint.lifecycle.is_up,
            )
        except RolloutError:
            return None
        if not isinstance(link, HostSocket):  # another server has taken its address
            link.abort()
            return None
        link.replies = replies
        link.inherit_cautions(source)
        self._reconnect_on_drop(link)
        return link

    async def _end_session(self, name: str, deadline: float) -> None:
        async def attempt() -> None:
            async with self._end_limit:
                with anyio.move_on_after(self.settings.connect_timeout):
                    await self.http.send(Request("DELETE", "/ws", headers={hosting.SESSION: name}))

        with suppress(RolloutError):  # the host ends it by itself, after its grace
            await Backoff(0.05, 1, deadline).retry(attempt, when=is_transient)
        self._open_sessions.discard(name)
