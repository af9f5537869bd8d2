"""The queue for slots: first come, first served, and a batch whole or not at all.

Slots stay idle in the supply until the first waiter can have all of its own, so no two batches
hold half each. A session that is replacing its link goes first, because its lease is already
counted and the waiters may be waiting for it to end. For the same reason a fork goes next.
"""

import asyncio
import copy
from collections import Counter, OrderedDict
from dataclasses import dataclass, field, replace
from itertools import chain, islice, takewhile
from time import monotonic

from rollout_transports.connector import Connector
from rollout_transports.errors import (
    EnvError,
    PoolTimeout,
    RolloutError,
    UsageError,
    how_to_set,
    is_transient,
)

from .context import PoolContext
from .hosts import Slot
from .settings import backoff_of
from .supply import SlotSupply

_PATIENCE = 2.0  # seconds of nothing but refusals before a waiting batch is looked at
_MOST_BUILDS = 5


@dataclass(eq=False, slots=True)
class _Waiter:
    count: int
    repair: bool = False
    places_only: bool = False
    """For forks, which get their slots from their parents."""
    first: bool = False
    granted: bool = False
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    slots: list[Slot] = field(default_factory=list)
    error: RolloutError | None = None
    timer: asyncio.TimerHandle | None = None

    @property
    def slots_wanted(self) -> int:
        return 0 if self.places_only else self.count


class LeaseQueue:
    def __init__(self, context: PoolContext, connectors: list[Connector]) -> None:
        self.leased = 0
        self.on_top = 0
        """Sessions beyond the pool's size, which only wait to be cloned."""
        self.parents: Counter[object] = Counter()
        """The leases that have forks, or are waiting for some."""
        self._settings = context.settings
        self._repairs: OrderedDict[_Waiter, None] = OrderedDict()
        self._queue: OrderedDict[_Waiter, None] = OrderedDict()
        self._queued = 0
        self.closed = False
        backoff = backoff_of(context.settings.retry)
        self._builds = replace(backoff, attempts=min(backoff.attempts, _MOST_BUILDS))
        self.supply = SlotSupply(context, connectors, self)

    @property
    def waiting(self) -> int:
        return len(self._repairs) + len(self._queue)

    async def lease(self, count: int) -> list[Slot]:
        self._require_room(count, f"a batch of {count}")
        if not self.waiting and self._fits(count):
            self.leased += count
            return [self.supply.take() for _ in range(count)]
        return await self._wait(count, repair=False)

    async def reserve(self, count: int, *, for_a_parent: bool = False) -> None:
        """Count as many leases, which have no slots yet."""
        if for_a_parent:
            self._require_room(count + 1, f"a session with {count} fork(s)")
        await self._wait_once(_Waiter(count, places_only=True, first=for_a_parent))

    async def replacement(self) -> Slot:
        """A slot for a lease whose own has been discarded."""
        [slot] = await self._wait(1, repair=True)
        return slot

    def release(self, slot: Slot | None, *, on_top: bool = False) -> None:
        """End one lease, with its slot if it still has one."""
        self.on_top -= on_top
        self.leased -= not on_top
        if slot is not None:
            self.supply.give_back(slot)
        self.serve()

    def close(self) -> None:
        self.closed = True
        for waiter in [*self._repairs, *self._queue]:
            self._fail(waiter, UsageError("the pool was closed during the wait for a session"))
        self.serve()

    def serve(self) -> None:
        while self._repairs and self.supply.idle:
            self._grant(next(iter(self._repairs)))
        while self._queue and self._may_go(first := next(iter(self._queue))):
            if first.first and self.leased + first.count > self.supply.ceiling:
                self._fail(first, self._no_room("every session waits for forks, and none can fit"))
            else:
                self.leased += first.count
                self._grant(first)
        self.supply.most = max(self._settings.size, self.leased) + self.on_top
        self.supply.want(len(self._repairs) + min(self._queued, max(self._room, 0)))

    def refused(self) -> None:
        first, hosts = next(iter(self._queue), None), self.supply.hosts
        starved = all(
            host.held >= host.limit
            or host.given_up
            or (host.refused_since and monotonic() - host.refused_since > _PATIENCE)
            for host in hosts
        )
        if first is None or first.count == 1 or first.places_only or not starved:
            return
        if first.count > self.supply.ceiling:
            self._fail(first, self._no_room(f"a batch of {first.count} can never fit"))
        elif not self.leased:  # another pool may hold the other half, and be waiting for ours
            self.supply.step_back(_PATIENCE)

    def unreachable(self, error: RolloutError) -> None:
        waiters = chain(self._repairs, self._queue)
        # A rejection ends one wait, so that each caller gets an answer to a dial of its own.
        doomed = filter(self._needs_a_dial, waiters) if is_transient(error) else islice(waiters, 1)
        for waiter in list(doomed):
            self._fail(waiter, copy.copy(error))

    @property
    def _room(self) -> int:
        return self._settings.size - self.leased

    def _require_room(self, count: int, what: str) -> None:
        limit = sum(host.limit for host in self.supply.hosts)
        if count > min(self._settings.size, limit):
            bound = f"size is {self._settings.size}"
            bound = bound if count > self._settings.size else f"max_sessions adds up to {limit}"
            raise UsageError(f"{what} can never fit, since {bound}; raise it or ask for fewer")

    def _may_go(self, waiter: _Waiter) -> bool:
        if not waiter.places_only:
            return self._fits(waiter.count)
        # If every session is waiting for forks, none will end until one of them has had its own.
        stuck = self.leased == (len(self.parents) if waiter.first else 0)
        return stuck or waiter.count <= min(self._room, self.supply.ceiling - self.leased)

    def _fits(self, count: int) -> bool:
        if count > min(self.supply.idle, self._room):
            return False
        # Slots that dropped links left free are not a new batch's: their sessions need them back.
        alone = count <= 1 or not self.leased
        return alone or self.leased + count <= self.supply.ceiling

    def _needs_a_dial(self, waiter: _Waiter) -> bool:
        return waiter.repair or waiter.slots_wanted > self.supply.open

    async def _wait(self, count: int, *, repair: bool) -> list[Slot]:
        """A server that fails to build an env may well build the next, so it gets a few tries."""
        return await self._builds.retry(
            lambda: self._wait_once(_Waiter(count, repair)),
            when=lambda error: isinstance(error, EnvError) and error.code == "FACTORY_ERROR",
        )

    async def _wait_once(self, waiter: _Waiter) -> list[Slot]:
        if self.closed:
            raise UsageError("the pool is closed; open a new one")
        if (error := self.supply.shut_out()) and self._needs_a_dial(waiter):
            raise copy.copy(error)
        (self._repairs if waiter.repair else self._queue)[waiter] = None
        if waiter.first:
            earlier = [e for e in takewhile(lambda e: e.first, self._queue) if e is not waiter]
            for each in reversed([*earlier, waiter]):
                self._queue.move_to_end(each, last=False)
        self._queued += 0 if waiter.repair else waiter.slots_wanted
        self._set_timer(waiter, self._settings.timeouts.acquire)
        self.serve()
        try:
            await waiter.woken.wait()
        except BaseException:
            self._wake(waiter)
            if waiter.granted and not waiter.repair:  # just as it was cancelled
                self.leased -= waiter.count
            for slot in waiter.slots:
                self.supply.give_back(slot, used=False)
            self.serve()
            raise
        if waiter.error:
            raise waiter.error
        return waiter.slots

    def _set_timer(self, waiter: _Waiter, seconds: float) -> None:
        waiter.timer = asyncio.get_running_loop().call_later(seconds, self._time_out, waiter)

    def _time_out(self, waiter: _Waiter) -> None:
        acquire = self._settings.timeouts.acquire
        # An outage is the retry policy's to bound, so it does not count against this wait.
        if self.supply.all_down and self._needs_a_dial(waiter):
            self._set_timer(waiter, acquire)
        elif (left := self.supply.revived_at + acquire - monotonic()) > 0:
            self._set_timer(waiter, left)
        else:
            self._fail(waiter, self._no_room(f"waited {acquire:g} s for {waiter.count} session(s)"))
            self.serve()

    def _no_room(self, problem: str) -> PoolTimeout:
        return PoolTimeout(
            f"{problem}: {self.leased} of the pool's {self._settings.size} are leased, and "
            f"{self.waiting} caller(s) wait, on {'; '.join(map(str, self.supply.hosts))}. Ask for "
            "fewer at once, raise the server's max_concurrent_envs, or wait longer with "
            + how_to_set("acquire_timeout", "Timeouts(acquire=)")
        )

    def _grant(self, waiter: _Waiter) -> None:
        waiter.slots = [self.supply.take() for _ in range(waiter.slots_wanted)]
        waiter.granted = True
        self._wake(waiter)

    def _fail(self, waiter: _Waiter, error: RolloutError) -> None:
        waiter.error = error
        self._wake(waiter)

    def _wake(self, waiter: _Waiter) -> None:
        if waiter.woken.is_set():
            return
        waiter.woken.set()
        del (self._repairs if waiter.repair else self._queue)[waiter]
        self._queued -= 0 if waiter.repair else waiter.slots_wanted
        if waiter.timer is not None:
            waiter.timer.cancel()
