"""Keeps a moment of an episode, so that sessions can start from it one after another.

The moment is held in an extra session, the origin. On rollout's host each session clones the origin
when its turn comes, and the last takes it over, so they need not all fit in the pool at once. Where
cloning is not possible, a session replays the episode up to that moment.
"""

import asyncio
import copy
from typing import Any

from rollout_transports.errors import EpisodeLost
from rollout_transports.messages import StepResult

from .channel import Channel, ForkPoint, run_one
from .forks import NoRoom, allow_replay, can_clone, clone, replay, require_forkable
from .lender import Lender


class Origin:
    """A moment that `count` sessions start from. Each of them calls `leave` once, used or not."""

    def __init__(self, lender: Lender, count: int) -> None:
        self._lender, self._left = lender, count
        self._lock = asyncio.Lock()
        self._channel: Channel | None = None
        self._point: ForkPoint | None = None
        self._first: StepResult | None = None

    async def keep(self, parent: Channel) -> None:
        """Keep the moment that `parent` is at. Raises `UsageError` if it cannot be forked there.

        This never waits for another episode to end, since that one may be waiting to fork too.
        """
        lender, point = self._lender, parent.point()
        self._channel = origin = lender.lease_extra()
        origin.lease.is_scored = True
        try:
            if not await clone(lender, parent, origin, point, may_wait=lambda: False):
                self.close()
        except NoRoom:
            self.close()
            await allow_replay(lender, parent, point)
        except BaseException:
            self.close()
            raise
        parent.start_from(point)  # the rules for forks now apply to it too
        self._point = point

    async def reset(self, channel: Channel, task: dict[str, Any]) -> StepResult:
        """Put `channel` at the one reset that all share, and return the first observation."""
        async with self._lock:
            try:
                first = self._first or await self._reset(channel, task)
                is_ready = await self._hand_to(channel)
            except BaseException:
                if self._first is None:  # none has begun, so the next may reset again
                    self.close()
                raise
            self._first = first
        if not is_ready:
            await self._replay(channel)
        return copy.deepcopy(first)

    async def start(self, channel: Channel) -> None:
        """Put `channel`, which has no slot, at the moment. It may be tried again if it fails."""
        async with self._lock:
            is_ready = await self._hand_to(channel)
        if not is_ready:
            await channel.lease.renew()  # first, or a long wait for a slot would lose the episode
            await self._replay(channel)

    def leave(self) -> None:
        self._left -= 1
        if self._left <= 0:
            self.close()

    def close(self) -> None:
        origin, self._channel = self._channel, None
        self._lender.release([origin] if origin else [])

    async def _reset(self, channel: Channel, task: dict[str, Any]) -> StepResult:
        origin = self._channel = self._lender.lease_extra()
        origin.lease.is_scored, origin.lease.deal = True, channel.lease.deal
        await origin.lease.renew()
        first: StepResult = await run_one("reset", origin, task)
        self._point = origin.point()
        require_forkable(origin, self._point.journal.is_seeded)
        origin.start_from(self._point)  # the rules for forks now apply to it too
        return first

    async def _hand_to(self, channel: Channel) -> bool:
        """Give `channel` the origin or a clone of it. Return false if it must be replayed."""
        lender, origin, point = self._lender, self._channel, self._point
        assert point is not None
        if origin is None or origin.lease.slot is None:
            if not (point.journal.is_seeded or point.journal.evidence):
                step = len(point.journal) - 1
                raise EpisodeLost("the start that it shares was lost", step=step, restartable=False)
            return False
        if self._left > 1 and can_clone(origin):
            try:
                if await clone(lender, origin, channel, point, may_wait=self._room_will_come):
                    return True
            except NoRoom:
                await allow_replay(lender, origin, point)
            if origin.lease.slot is None:
                return False
        slot, origin.lease.slot = origin.lease.slot, None
        channel.lease.take(slot)
        channel.start_from(point)
        self.close()
        return True

    def _room_will_come(self) -> bool:
        """Return false if origins alone fill the server, so that no episode is left to end."""
        slot = self._channel.lease.slot if self._channel else None
        return slot is not None and self._lender.extras_on(slot.server) < slot.server.ceiling

    async def _replay(self, channel: Channel) -> None:
        assert self._point is not None
        await replay(channel, self._point)
