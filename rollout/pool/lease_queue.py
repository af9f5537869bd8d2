"""Leases, and the queue of callers that wait for them: in order, and a batch all or none.

Slots stay idle in the supply until the first waiter can have all that it needs, so two batches
never hold half each. A session that is replacing its link goes first, because its lease is already
counted and the other waiters may be waiting for it to end. For the same reason, forks go next.
"""

import asyncio
import copy
from collections import Counter, OrderedDict
from collections.abc import Container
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
from rollout_transports.host_connector import Deal, HostLink
from rollout_transports.link import Link

from .context import PoolContext
from .env_settings import EnvSettings
from .retries import backoff_of
from .servers import Slot
from .supply import SlotSupply

_STUCK_AFTER = 2.0  # seconds of nothing but refusals, after which a batch counts as stuck
_MAX_BUILD_ATTEMPTS = 5


@dataclass(eq=False, slots=True)
class _Waiter:
    """One caller that is waiting for `count` leases, or for a slot to replace a dropped one."""

    count: int
    is_replacement: bool = False
    needs_no_slots: bool = False
    """Whether it needs leases but no slots, as forks do, which get theirs by cloning."""
    has_priority: bool = False
    """Whether it goes ahead of other waiters, because it is to be a fork of a held session."""
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    slots: list[Slot] = field(default_factory=list)
    error: RolloutError | None = None
    timer: asyncio.TimerHandle | None = None

    @property
    def slots_wanted(self) -> int:
        return 0 if self.needs_no_slots else self.count


class LeaseQueue:
    """Counts a pool's leases, and makes callers wait until their sessions fit."""

    def __init__(self, context: PoolContext, connectors: list[Connector]) -> None:
        self.leased = 0
        self.extra_leases = 0
        """Leases beyond the pool's size, whose sessions only wait to be cloned."""
        self.parents: Counter[Lease] = Counter()
        """The leases that have forks, or are waiting for some."""
        self._settings = context.settings
        self._replacements: OrderedDict[_Waiter, None] = OrderedDict()
        self._queue: OrderedDict[_Waiter, None] = OrderedDict()
        self._slots_wanted = 0
        self.closed = False
        backoff = backoff_of(context.settings.retry)
        self._build_retry = replace(backoff, attempts=min(backoff.attempts, _MAX_BUILD_ATTEMPTS))
        self.supply = SlotSupply(context, connectors, self.serve, self._on_refusal, self._on_outage)

    @property
    def waiting(self) -> int:
        return len(self._replacements) + len(self._queue)

    async def lease(self, count: int) -> list[Slot]:
        """Wait for `count` slots. Raise `PoolTimeout` if they do not come in time."""
        self.require_room(count, f"a batch of {count}")
        if not self.waiting and self._fits(count):
            self.leased += count
            return [self.supply.take() for _ in range(count)]
        return await self.wait_for_slots(count)

    async def reserve(self, count: int, *, goes_first: bool = False) -> None:
        """Wait until `count` more leases fit, and count them without giving them slots."""
        await self._wait_once(_Waiter(count, needs_no_slots=True, has_priority=goes_first))

    async def wait_for_slots(self, count: int, *, is_replacement: bool = False) -> list[Slot]:
        """Wait for slots, with a few more tries if the server fails to build an env."""
        return await self._build_retry.retry(
            lambda: self._wait_once(_Waiter(count, is_replacement)),
            when=lambda error: isinstance(error, EnvError) and error.code == "FACTORY_ERROR",
        )

    def release(self, slot: Slot | None, *, is_extra: bool = False) -> None:
        """End one lease, with its slot if it still has one."""
        self.extra_leases -= is_extra
        self.leased -= not is_extra
        if slot is not None:
            self.supply.give_back(slot)
        self.serve()

    def close(self) -> None:
        self.closed = True
        for waiter in [*self._replacements, *self._queue]:
            self._fail(waiter, UsageError("the pool was closed during the wait for a session"))
        self.serve()

    def serve(self) -> None:
        """Grant the waiters that fit now, and tell the supply how many more slots are wanted."""
        while self._replacements and self.supply.idle:
            self._grant(next(iter(self._replacements)))
        while self._queue and self._can_grant(first := next(iter(self._queue))):
            if first.has_priority and self.leased + first.count > self.supply.ceiling:
                self._fail_for_room(first, "every session waits for forks, and none can fit")
            else:
                self.leased += first.count
                self._grant(first)
        self.supply.max_slots = max(self._settings.size, self.leased) + self.extra_leases
        self.supply.want(len(self._replacements) + min(self._slots_wanted, max(self._room, 0)))

    def _on_refusal(self) -> None:
        """End or break the wait of a batch that full servers keep turning away."""
        first, servers = next(iter(self._queue), None), self.supply.servers
        starved = all(
            server.held >= server.limit
            or server.given_up
            or (server.refused_since and monotonic() - server.refused_since > _STUCK_AFTER)
            for server in servers
        )
        if first is None or first.count == 1 or first.needs_no_slots or not starved:
            return
        if first.count > self.supply.ceiling:
            self._fail_for_room(first, f"a batch of {first.count} can never fit")
        elif not self.leased:  # another pool may hold the other half, and be waiting for ours
            self.supply.yield_slots(_STUCK_AFTER)

    def _on_outage(self, error: RolloutError) -> None:
        waiters = chain(self._replacements, self._queue)
        # A rejection ends one wait, so that each caller gets an answer to a dial of its own.
        failing = filter(self._needs_a_dial, waiters) if is_transient(error) else islice(waiters, 1)
        for waiter in list(failing):
            self._fail(waiter, copy.copy(error))

    @property
    def _room(self) -> int:
        return self._settings.size - self.leased

    def require_room(self, count: int, what: str) -> None:
        """Raise `UsageError` if so many sessions can never be held at once."""
        limit = sum(server.limit for server in self.supply.servers)
        if count > min(self._settings.size, limit):
            bound = f"size is {self._settings.size}"
            bound = bound if count > self._settings.size else f"max_sessions adds up to {limit}"
            raise UsageError(f"{what} can never fit, since {bound}; raise it or ask for fewer")

    def _can_grant(self, waiter: _Waiter) -> bool:
        if not waiter.needs_no_slots:
            return self._fits(waiter.count)
        # If every session is waiting for forks, none will end until one of them has had its own.
        stuck = self.leased == (len(self.parents) if waiter.has_priority else 0)
        return stuck or waiter.count <= min(self._room, self.supply.ceiling - self.leased)

    def _fits(self, count: int) -> bool:
        if count > min(self.supply.idle, self._room):
            return False
        # Slots that dropped links left free are not a new batch's: their sessions need them back.
        alone = count <= 1 or not self.leased
        return alone or self.leased + count <= self.supply.ceiling

    def _needs_a_dial(self, waiter: _Waiter) -> bool:
        return waiter.is_replacement or waiter.slots_wanted > self.supply.open

    async def _wait_once(self, waiter: _Waiter) -> list[Slot]:
        if self.closed:
            raise UsageError("the pool is closed; open a new one")
        if (error := self.supply.long_pause_error()) and self._needs_a_dial(waiter):
            raise copy.copy(error)
        (self._replacements if waiter.is_replacement else self._queue)[waiter] = None
        if waiter.has_priority:
            ahead = takewhile(lambda each: each.has_priority and each is not waiter, self._queue)
            for each in reversed([*ahead, waiter]):
                self._queue.move_to_end(each, last=False)
        self._slots_wanted += 0 if waiter.is_replacement else waiter.slots_wanted
        self._set_timer(waiter, self._settings.timeouts.acquire)
        self.serve()
        try:
            await waiter.woken.wait()
        except BaseException:
            if waiter.woken.is_set() and not (waiter.error or waiter.is_replacement):
                self.leased -= waiter.count  # it was granted just as it was cancelled
            self._wake(waiter)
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
            self._fail_for_room(waiter, f"waited {acquire:g} s for {waiter.count} session(s)")
            self.serve()

    def _fail_for_room(self, waiter: _Waiter, problem: str) -> None:
        servers = "; ".join(map(str, self.supply.servers))
        message = (
            f"{problem}: {self.leased} of the pool's {self._settings.size} are leased, and "
            f"{self.waiting} caller(s) wait, on {servers}. Ask for fewer at once, raise the "
            "server's max_concurrent_envs, or wait longer with "
            + how_to_set("acquire_timeout", "Timeouts(acquire=)")
        )
        self._fail(waiter, PoolTimeout(message))

    def _grant(self, waiter: _Waiter) -> None:
        waiter.slots = [self.supply.take() for _ in range(waiter.slots_wanted)]
        self._wake(waiter)

    def _fail(self, waiter: _Waiter, error: RolloutError) -> None:
        waiter.error = error
        self._wake(waiter)

    def _wake(self, waiter: _Waiter) -> None:
        if waiter.woken.is_set():
            return
        waiter.woken.set()
        del (self._replacements if waiter.is_replacement else self._queue)[waiter]
        self._slots_wanted -= 0 if waiter.is_replacement else waiter.slots_wanted
        if waiter.timer is not None:
            waiter.timer.cancel()


class Lease:
    """Counts as one of the pool's sessions, and holds a slot, which a recovery can replace."""

    def __init__(self, queue: LeaseQueue, slot: Slot | None, *, is_extra: bool = False) -> None:
        self._queue = queue
        self.slot = slot
        self.is_extra = is_extra
        """Whether it only waits to be cloned, and so does not count against the pool's size."""
        self.is_scored = False
        """Whether the episode is to be scored, so that a failed step's cause must be found."""
        self.alone: Container[int] = ()
        """The numbers of the steps to send alone, since the server died during them before."""
        self.deal: Deal | None = None
        """The position of its task's reset. With `None`, the pool numbers the resets."""
        self.url = (slot.server if slot else queue.supply.servers[0]).url
        """The endpoint that was used last."""

    async def renew(self) -> Slot:
        """Close the slot, and wait for another."""
        self.drop()
        [slot] = await self._queue.wait_for_slots(1, is_replacement=True)
        return self.take(slot)

    def take(self, slot: Slot) -> Slot:
        self.slot, self.url = slot, slot.server.url
        return slot

    async def reattach(self) -> Link | None:
        """Return a new link to the same env instance, or `None` if the server did not keep it."""
        slot = self.slot
        if slot is None or (link := await slot.server.connector.reattach(slot.link)) is None:
            return None
        slot.link = link
        return link

    def drop(self) -> None:
        """Close the slot, but keep the lease."""
        slot, self.slot = self.slot, None
        if slot is not None:
            self._queue.supply.discard(slot)

    def release(self) -> None:
        slot, self.slot = self.slot, None
        self._queue.parents.pop(self, None)
        self._queue.release(slot, is_extra=self.is_extra)

    def diagnose_failures(self, alone: Container[int] = (), deal: Deal | None = None) -> None:
        """Make recovery find the cause of a failed step, for a caller that scores the episode."""
        self.is_scored, self.alone, self.deal = True, alone, deal

    @property
    def is_reused(self) -> bool:
        """Whether an earlier lease had this env instance. On rollout's host that needs `reuse`."""
        slot = self.slot
        return bool(
            slot and slot.used and (not isinstance(slot.link, HostLink) or slot.link.reuses)
        )

    @property
    def wire(self) -> dict[str, str]:
        """The server's transport and message format. It is empty for OpenEnv's own frames."""
        return self.slot.link.wire if self.slot else {}

    def cautions(self, settings: EnvSettings) -> dict[str, str]:
        """Return warnings that the latest episode may not be the intended one, by kind of doubt."""
        if self.slot is None:
            return {}
        cautions = self.slot.link.cautions
        if self.slot.server.connector.one_at_a_time and settings.other_ranks:
            cautions["shared_state"] = (
                "the server keeps one env, and this job has several ranks. Give each rank a server "
                "of its own, with max_sessions=1 on its Endpoint to say so"
            )
        return cautions
