"""The channels that an open pool has lent out, so that closing it takes them all back."""

import itertools
from collections.abc import Iterable
from contextlib import suppress

from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import RolloutError, UsageError
from rollout_transports.keep_awake import keep_awake

from .channel import Channel
from .context import PoolContext
from .hosts import Slot
from .lease import Lease
from .lease_queue import LeaseQueue
from .settings import ask_patiently


class Lender:
    def __init__(self, context: PoolContext, queue: LeaseQueue) -> None:
        self.context = context
        self.queue = queue
        self.hosts = queue.supply.hosts
        self._channels: set[Channel] = set()
        self._numbers = itertools.count(1)
        for host in self.hosts if context.settings.is_standard else ():
            context.tasks.spawn(keep_awake(host.connector))

    @property
    def ceiling(self) -> float:
        """The most sessions that the servers would give, as far as the pool has learnt."""
        return self.queue.supply.ceiling

    @property
    def why_one_at_a_time(self) -> str | None:
        """The evidence that a server keeps one env for all its callers, if there is any."""
        return next(filter(None, (host.connector.one_at_a_time for host in self.hosts)), None)

    async def plays_one_at_a_time(self) -> bool:
        """Make first contact, and say whether a server keeps one env for all its callers."""
        for host in self.hosts:
            with suppress(RolloutError):  # a server that is down is for the leases to report
                await ask_patiently(self.context.settings.retry, host.connector.learn)
        return self.why_one_at_a_time is not None

    async def settle(self) -> None:
        """Wait until the servers are fit for another pool to use."""
        for host in self.hosts:
            await host.connector.settle()

    async def endpoints_to_share(self) -> list[Endpoint]:
        """Return the endpoints for other processes to divide. A single env allows one session."""
        endpoints = [each.derive() for each in self.context.endpoints]
        for endpoint, host in zip(endpoints, self.hosts, strict=True):
            await host.life.hand_over(restarts=True)
            await ask_patiently(self.context.settings.retry, host.connector.learn)
            # Over HTTP, another process could take a restarted server for the one that it used.
            host.life.restarts = host.connector.settings.transport != "http"
            if host.connector.one_at_a_time:
                endpoint.max_sessions = 1
        return endpoints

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
