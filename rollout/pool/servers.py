"""What the pool knows of each server: its slots, load, health and capacity."""

import asyncio
import math
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from time import monotonic

from rollout_transports.backoff import Backoff
from rollout_transports.connector import Connector
from rollout_transports.errors import RolloutError
from rollout_transports.host_connector import HostLink
from rollout_transports.link import Link

_FULL_BACKOFF = Backoff(0.05, 1)  # a server frees an aborted session's slot in about 0.05 s
_MIN_PAUSE = 0.01


@dataclass(eq=False, slots=True)
class Slot:
    """One of a server's sessions that the pool holds, through a link."""

    server: "Server"
    link: Link
    used: bool = False
    """Whether an earlier lease had this slot, and so its env instance."""
    is_clone: bool = False
    _deaths: int = field(init=False)

    def __post_init__(self) -> None:
        self._deaths = self.server.lifecycle.deaths

    async def server_has_died(self) -> bool:
        """Return whether the server has exited since the slot was opened, even if it is back."""
        lifecycle = self.server.lifecycle
        if (
            lifecycle.is_up
            and await self.server.connector.is_up()
            and lifecycle.deaths == self._deaths
        ):
            return False
        lifecycle.note_death_during_step()
        return True


class Server:
    """One endpoint of a pool, with the figures that decide whether to open more slots on it."""

    def __init__(self, connector: Connector, on_resume: Callable[[], None]) -> None:
        self.connector = connector
        self.isolation = Isolation(connector.links)
        self.url = connector.endpoint.url
        self.lifecycle = connector.endpoint.lifecycle
        self.lifecycle.on_death.append(self._drop_links)
        self.limit: float = connector.endpoint.max_sessions or math.inf
        self.idle: OrderedDict[Slot, float] = OrderedDict()
        """Unused slots, oldest first, with the time that each came back."""
        self.held = 0
        """Slots that are idle, leased or closing."""
        self.closing = 0
        self.dialing = 0

        self.answered = False
        """Whether it has ever answered. An address that has not is retried only briefly."""
        self.failure: RolloutError | None = None
        """The error of the last dial, while the server is set aside."""
        self.failing_since = 0.0
        self.reviving = False
        self.given_up = False

        self.capacity: int | None = None
        """The server's own figure. It is only a hint: it is per process, and for all clients."""
        self.refused_since: float | None = None
        self._refusals = 0
        self._timer: asyncio.TimerHandle | None = None
        self._on_resume = on_resume

    @property
    def load(self) -> int:
        return self.held - self.closing + self.dialing

    @property
    def paused(self) -> bool:
        return self._timer is not None

    @property
    def pause_left(self) -> float:
        return self._timer.when() - asyncio.get_running_loop().time() if self._timer else 0

    @property
    def has_room(self) -> bool:
        """Whether a new session is likely to be let in."""
        ceiling = min(self.limit, self.capacity or math.inf)
        return not (self.failure or self.refused_since) and self.held + self.dialing < ceiling

    @property
    def can_dial(self) -> bool:
        if self.paused or self.failure or self.held + self.dialing >= self.limit:
            return False
        return self.has_room or not self.dialing  # if it seems full, one dial at a time

    @property
    def ceiling(self) -> float:
        """The most sessions that the server could ever give us, as far as we can tell."""
        live = min(self.held, len(self.connector.links))
        if self.capacity is None or live > self.capacity:  # as with several workers
            return self.limit
        return min(self.limit, self.capacity)

    def note_admitted(self, link: Link) -> None:
        if isinstance(link, HostLink):
            self.capacity = self.capacity or link.capacity
        self.held += 1
        self.refused_since, self._refusals = None, 0

    def note_refused(self, capacity: int | None) -> None:
        self.capacity = capacity
        self.refused_since = self.refused_since or monotonic()
        if not self.paused:
            self._refusals += 1
            self.pause(_FULL_BACKOFF.pause(self._refusals))

    def note_freed(self) -> None:
        self.held -= 1
        self.closing -= 1
        if self.refused_since and not self.failure:
            self._refusals = 0
            self.unpause()

    def pause(self, seconds: float) -> None:
        self.unpause()
        self._timer = asyncio.get_running_loop().call_later(max(seconds, _MIN_PAUSE), self._resume)

    def unpause(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _drop_links(self) -> None:
        """Drop all links, or an episode over HTTP would go on in the restarted server."""
        for link in list(self.connector.links):
            link.abort("the server exited")

    def _resume(self) -> None:
        self._timer = None
        self._on_resume()

    def __str__(self) -> str:
        facts = [f"we hold {self.held}"]
        if self.capacity is not None:
            facts.append(f"the server allows {self.capacity} in all")
        if self.limit < math.inf:
            facts.append(f"max_sessions is {self.limit}")
        if self.failure:
            facts.append(f"it is set aside: {self.failure.message}")
        return f"{self.url} ({', '.join(facts)})"


_POLL = 0.01


class Isolation:
    """Lets one step at a time have a server to itself, so that a crash can be blamed on it."""

    def __init__(self, links: set[Link]) -> None:
        self.waiting = 0
        """How many steps want the server alone. While any does, no other request is sent."""
        self._links = links
        self._turn = asyncio.Lock()
        self._is_over = asyncio.Event()
        self._drained = False
        self._ended = 0.0

    @property
    def last_active(self) -> float:
        return monotonic() if self.waiting else self._ended

    async def over(self) -> None:
        """Wait until no step wants the server alone."""
        while self.waiting:
            await self._is_over.wait()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """Wait for the requests in flight to end, and hold back all others during the block."""
        self.waiting += 1
        self._is_over.clear()
        try:
            async with self._turn:
                while not self._drained and any(link.busy for link in self._links):
                    await asyncio.sleep(_POLL)
                self._drained = True
                yield
        finally:
            self.waiting -= 1
            if not self.waiting:
                self._drained, self._ended = False, monotonic()
                self._is_over.set()
