"""Turns the slots of an open pool into channels, and takes them all back when it closes."""

import itertools
from collections.abc import Iterable
from contextlib import suppress

from rollout_transports.connector import Connector
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import RolloutError, UsageError
from rollout_transports.keep_awake import keep_awake

from .channel import Channel
from .context import PoolContext
from .lease_queue import Lease, LeaseQueue
from .retries import ask_with_retries
from .servers import Server, Slot


class Lender:
    """The inside of an open pool: it lends channels, and reports what the servers allow."""

    def __init__(self, context: PoolContext, connectors: list[Connector]) -> None:
        self.context = context
        self.queue = LeaseQueue(context, connectors)
        self.servers = self.queue.supply.servers
        self._channels: set[Channel] = set()
        self._numbers = itertools.count(1)
        for server in self.servers if context.settings.is_standard else ():
            context.tasks.spawn(keep_awake(server.connector))

    @property
    def ceiling(self) -> float:
        """The most sessions that the servers would give, as far as the pool has learned."""
        return self.queue.supply.ceiling

    @property
    def why_one_at_a_time(self) -> str | None:
        """The evidence that a server keeps one env for all its callers, if there is any."""
        return next(filter(None, (server.connector.one_at_a_time for server in self.servers)), None)

    async def plays_one_at_a_time(self) -> bool:
        """Make first contact, and return whether a server keeps one env for all its callers."""
        for server in self.servers:
            with suppress(RolloutError):  # a server that is down is for the leases to report
                await ask_with_retries(self.context.settings.retry, server.connector.learn)
        return self.why_one_at_a_time is not None

    async def settle(self) -> None:
        """Wait for abandoned requests to end, so that another pool can use the servers."""
        for server in self.servers:
            await server.connector.settle()

    async def endpoints_to_share(self) -> list[Endpoint]:
        """Return the endpoints for other processes to divide. A single env allows one session."""
        endpoints = [each.derive() for each in self.context.endpoints]
        for endpoint, server in zip(endpoints, self.servers, strict=True):
            await server.lifecycle.hand_over(restarts=True)
            await ask_with_retries(self.context.settings.retry, server.connector.learn)
            # Over HTTP, another process could take a restarted server for the one that it used.
            server.lifecycle.restarts = server.connector.settings.transport != "http"
            if server.connector.one_at_a_time:
                endpoint.max_sessions = 1
        return endpoints

    async def lease(self, count: int) -> list[Channel]:
        return self._lend(await self.queue.lease(count))

    async def reserve(self, count: int, *, goes_first: bool = False) -> list[Channel]:
        """Return `count` channels for forks, which count as leased but have no slots yet."""
        await self.queue.reserve(count, goes_first=goes_first)
        return self._lend([None] * count)

    def lease_extra(self) -> Channel:
        """Return a channel with no slot, which does not count against the pool's size."""
        [channel] = self._lend([None], is_extra=True)
        self.queue.extra_leases += 1
        return channel

    def extras_on(self, server: Server) -> int:
        """Count the slots that the channels of `lease_extra` hold on this server."""
        slots = (each.lease.slot for each in self._channels if each.lease.is_extra)
        return sum(slot is not None and slot.server is server for slot in slots)

    def release(self, channels: Iterable[Channel]) -> None:
        for channel in channels:
            self._channels.discard(channel)
            channel.release()

    def close(self) -> None:
        self.queue.close()
        self.release(list(self._channels))

    def _lend(self, slots: Iterable[Slot | None], *, is_extra: bool = False) -> list[Channel]:
        if self.queue.closed:
            raise UsageError("the pool was closed during the wait for a session")
        leases = (Lease(self.queue, slot, is_extra=is_extra) for slot in slots)
        channels = [Channel(self.context, lease, next(self._numbers)) for lease in leases]
        self._channels.update(channels)
        return channels
