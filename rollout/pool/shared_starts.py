"""The groups in play on a pool whose episodes start from one another: trees, and `same_start`."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Protocol

from .channel import Channel
from .lender import Lender


@dataclass(frozen=True)
class StartGroup:
    """Identifies a group of `count` jobs that share one reset, or are the leaves of one tree."""

    count: int
    key: str = field(default_factory=lambda: uuid.uuid4().hex)


class OpenGroup(Protocol):
    """A group that is being played, and holds sessions for the members that are still to begin."""

    @property
    def waiting(self) -> int:
        """How many of its members cannot begin until another has forked or ended."""

    def close(self) -> None: ...


class SharedStarts:
    """The open groups of one open pool, and the places for their members."""

    def __init__(self, lender: Lender) -> None:
        self._lender = lender
        self.groups: dict[StartGroup, OpenGroup] = {}
        self._knows_capacity, self._first_lease = False, asyncio.Lock()

    @property
    def waiting(self) -> int:
        """How many members of the open groups cannot begin until another has forked or ended."""
        return sum(each.waiting for each in self.groups.values())

    def end(self, group: StartGroup) -> None:
        """Free what a group holds, since no more of its members will be played."""
        if found := self.groups.pop(group, None):
            found.close()

    @asynccontextmanager
    async def place(self, *, goes_first: bool) -> AsyncIterator[Channel]:
        """Reserve a channel, which gets its slot from an `Origin`.

        One that `goes_first` passes the callers who wait for a slot, since its origin may hold it.
        """
        lender = self._lender
        if not (self._knows_capacity or goes_first):
            async with self._first_lease:  # origins could fill a server whose size is not yet known
                if not self._knows_capacity:
                    lender.release(await lender.lease(1))
                    self._knows_capacity = True
        [channel] = await lender.reserve(1, goes_first=goes_first)
        try:
            yield channel
        finally:
            lender.release([channel])
