"""Episodes that start as forks of one reset.

On our host the reset is made in a session of its own, the origin. Each member clones it when its
turn comes, and the last takes it over, so the members need not all be playing at once.
"""

import asyncio
import copy
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from rollout_transports.errors import EpisodeLost
from rollout_transports.host_connector import Deal
from rollout_transports.messages import StepResult

from .channel import Channel, Point, run_one
from .forks import can_clone, clone, replay, require_forkable
from .lender import Lender


@dataclass(frozen=True)
class Twins:
    """What the jobs of one start have in common. There are `count` of them."""

    count: int
    key: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass
class _Start:
    owner: object
    left: int
    """Members that have neither begun nor given up."""
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    origin: Channel | None = None
    made: tuple[Point, StepResult] | None = None
    shared: bool = False
    """Whether a member has begun, after which no other reset will do."""


class Starts:
    """Of one open pool."""

    def __init__(self, lender: Lender) -> None:
        self._lender = lender
        self._starts: dict[Twins, _Start] = {}
        self._met, self._meeting = False, asyncio.Lock()

    @contextmanager
    def member(self, twins: Twins, owner: object) -> Iterator["Member"]:
        start = self._starts.setdefault(twins, _Start(owner, twins.count))
        member = Member(self._lender, start)
        try:
            yield member
        finally:
            member.leave()
            if not start.left:
                self._starts.pop(twins, None)

    def forgo(self, twins: Twins) -> None:
        """One of its members will never be played."""
        if start := self._starts.get(twins):
            with self.member(twins, start.owner):
                pass

    def give_up(self, owner: object) -> None:
        """End the starts whose other members it will now never play."""
        for twins in [twins for twins, start in self._starts.items() if start.owner is owner]:
            origin = self._starts.pop(twins).origin
            self._lender.release([origin] if origin else [])

    @asynccontextmanager
    async def place(self) -> AsyncIterator[Channel]:
        """A member's channel. It has no slot until `Member.begin`."""
        lender = self._lender
        if not self._met:  # origins could fill a server whose size is not yet known
            async with self._meeting:
                if not self._met:
                    lender.release(await lender.lease(1))
                    self._met = True
        [channel] = await lender.reserve(1)
        try:
            yield channel
        finally:
            lender.release([channel])


class Member:
    def __init__(self, lender: Lender, start: _Start) -> None:
        self.begun = False
        self._lender, self._start = lender, start
        self._left = False

    async def begin(self, channel: Channel, task: dict[str, Any]) -> StepResult:
        """In place of a reset."""
        start = self._start
        async with start.turn:
            try:
                point, first = start.made = start.made or await self._reset(
                    task, channel.lease.deal
                )
                ready = await self._take_from_origin(channel, point)
            except BaseException:
                if not start.shared:
                    self._end_origin()
                    start.made = None
                raise
            start.shared = True
        if not ready:
            await replay(channel, point)
        self.begun = True
        self.leave()
        return copy.deepcopy(first)

    def leave(self) -> None:
        self._start.left -= not self._left
        self._left = True
        if not self._start.left:
            self._end_origin()

    async def _reset(self, task: dict[str, Any], deal: Deal | None) -> tuple[Point, StepResult]:
        origin = self._start.origin = self._lender.on_top()
        origin.lease.judged, origin.lease.deal = True, deal
        await origin.lease.renew()
        first = await run_one("reset", origin, task)
        require_forkable(self._lender, origin)
        origin.start_from(point := origin.point())  # so that it is not replayed either
        return point, first

    async def _take_from_origin(self, channel: Channel, point: Point) -> bool:
        """False if the member must replay the reset."""
        origin, seeded = self._start.origin, self._lender.context.settings.seeded
        if origin is None or origin.lease.slot is None:
            if not (seeded or point.journal.original):
                raise EpisodeLost("the start that it shares was lost", step=0, restartable=False)
            return False
        if self._start.left > 1 and can_clone(origin):
            if await clone(self._lender, origin, channel, point):
                return True
            if origin.lease.slot is None:
                return False
        slot, origin.lease.slot = origin.lease.slot, None
        channel.lease.take(slot)
        channel.start_from(point)
        self._end_origin()
        return True

    def _end_origin(self) -> None:
        origin, self._start.origin = self._start.origin, None
        self._lender.release([origin] if origin else [])
