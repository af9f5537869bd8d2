"""The channels that an open pool has lent out, so that closing it takes them all back."""

import itertools
from collections.abc import Iterable

from rollout_transports.errors import UsageError
from rollout_transports.keep_awake import keep_awake

from .channel import Channel
from .context import PoolContext
from .hosts import Slot
from .lease import Lease
from .lease_queue import LeaseQueue


class Lender:
    def __init__(self, context: PoolContext, queue: LeaseQueue) -> None:
        self.context = context
        self.queue = queue
        self._channels: set[Channel] = set()
        self._numbers = itertools.count(1)
        for host in queue.supply.hosts if context.settings.is_standard else ():
            context.tasks.spawn(keep_awake(host.connector))

    async def lease(self, count: int) -> list[Channel]:
        return self._lend(await self.queue.lease(count))

    async def reserve(self, count: int, *, for_a_parent: bool = False) -> list[Channel]:
        """Channels with no slots, for forks."""
        await self.queue.reserve(count, for_a_parent=for_a_parent)
        return self._lend([None] * count)

    def on_top(self) -> Channel:
        """One with no slot, which does not count against the pool's size."""
        [channel] = self._lend([None], on_top=True)
        self.queue.on_top += 1
        return channel

    def release(self, channels: Iterable[Channel]) -> None:
        for channel in channels:
            self._channels.discard(channel)
            channel.release()

    def close(self) -> None:
        self.queue.close()
        self.release(list(self._channels))

    def _lend(self, slots: Iterable[Slot | None], *, on_top: bool = False) -> list[Channel]:
        if self.queue.closed:
            raise UsageError("the pool was closed during the wait for a session")
        leases = (Lease(self.queue, slot, on_top=on_top) for slot in slots)
        channels = [Channel(self.context, lease, next(self._numbers)) for lease in leases]
        self._channels.update(channels)
        return channels
