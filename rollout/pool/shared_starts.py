"""Starts all the episodes of a group from one reset, for `same_start`.

The reset is made in an extra session, the origin. On rollout's host each member of the group clones
the origin when its turn comes, and the last takes it over, so the members need not all play at
once. Where cloning is not possible, a member replays the reset.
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

from .channel import Channel, ForkPoint, run_one
from .forks import can_clone, clone, replay, require_forkable
from .lender import Lender


@dataclass(frozen=True)
class StartGroup:
    """Identifies a group of `count` jobs that share one reset."""

    count: int
    key: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass
class _Start:
    """The progress of one group's shared reset."""

    owner: object
    left: int
    """How many members have neither begun nor given up."""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    origin: Channel | None = None
    result: tuple[ForkPoint, StepResult] | None = None
    """The point to fork from and the first observation, once the reset has been made."""
    shared: bool = False
    """Whether a member has begun, after which the reset cannot be made again."""


class SharedStarts:
    """The shared resets of the groups that one open pool is playing."""

    def __init__(self, lender: Lender) -> None:
        self._lender = lender
        self._starts: dict[StartGroup, _Start] = {}
        self._knows_capacity, self._first_lease = False, asyncio.Lock()

    @contextmanager
    def member(self, group: StartGroup, owner: object) -> Iterator["Member"]:
        """Join a group for one episode. `owner` is the runner that plays the group."""
        start = self._starts.setdefault(group, _Start(owner, group.count))
        member = Member(self._lender, start)
        try:
            yield member
        finally:
            member.leave()
            if not start.left:
                self._starts.pop(group, None)

    def skip_member(self, group: StartGroup) -> None:
        """Record that one member of the group will never be played."""
        if start := self._starts.get(group):
            with self.member(group, start.owner):
                pass

    def give_up(self, owner: object) -> None:
        """Release the origins of all the groups that `owner` has left unfinished."""
        for group in [group for group, start in self._starts.items() if start.owner is owner]:
            origin = self._starts.pop(group).origin
            self._lender.release([origin] if origin else [])

    @asynccontextmanager
    async def place(self) -> AsyncIterator[Channel]:
        """Reserve a channel for a member. It gets a slot in `Member.begin`."""
        lender = self._lender
        if not self._knows_capacity:  # origins could fill a server whose size is not yet known
            async with self._first_lease:
                if not self._knows_capacity:
                    lender.release(await lender.lease(1))
                    self._knows_capacity = True
        [channel] = await lender.reserve(1)
        try:
            yield channel
        finally:
            lender.release([channel])


class Member:
    """One episode's part in a shared reset."""

    def __init__(self, lender: Lender, start: _Start) -> None:
        self.begun = False
        self._lender, self._start = lender, start
        self._has_left = False

    async def begin(self, channel: Channel, task: dict[str, Any]) -> StepResult:
        """Put `channel` at the group's start, and return the first observation, as a reset does."""
        start = self._start
        async with start.lock:
            try:
                point, first = start.result = start.result or await self._reset(
                    task, channel.lease.deal
                )
                ready = await self._take_from_origin(channel, point)
            except BaseException:
                if not start.shared:
                    self._end_origin()
                    start.result = None
                raise
            start.shared = True
        if not ready:
            await replay(channel, point)
        self.begun = True
        self.leave()
        return copy.deepcopy(first)

    def leave(self) -> None:
        self._start.left -= not self._has_left
        self._has_left = True
        if not self._start.left:
            self._end_origin()

    async def _reset(self, task: dict[str, Any], deal: Deal | None) -> tuple[ForkPoint, StepResult]:
        origin = self._start.origin = self._lender.lease_extra()
        origin.lease.is_scored, origin.lease.deal = True, deal
        await origin.lease.renew()
        first = await run_one("reset", origin, task)
        require_forkable(self._lender, origin)
        origin.start_from(point := origin.point())  # the rules for forks now apply to it too
        return point, first

    async def _take_from_origin(self, channel: Channel, point: ForkPoint) -> bool:
        """Give `channel` the origin or a clone of it. Return false if it must replay the reset."""
        origin, seeded = self._start.origin, self._lender.context.settings.seeded
        if origin is None or origin.lease.slot is None:
            if not (seeded or point.journal.evidence):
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
