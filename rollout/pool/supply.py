"""The supply of slots: dials the least loaded host, revives dead ones, keeps idle links.

Bookkeeping happens in plain methods, so cancellation cannot split it. Whatever awaits runs in a
task of the pool's own, so a caller that gives up never strands a half-open link.
"""

from functools import partial
from time import monotonic
from typing import Protocol

import anyio

from rollout_transports.backoff import jittered
from rollout_transports.concurrency import TaskOwner
from rollout_transports.connector import Connector
from rollout_transports.errors import (
    ConnectFailed,
    LinkLost,
    RolloutError,
    ServerFull,
    is_transient,
)
from rollout_transports.events import log
from rollout_transports.host_connector import HostLink
from rollout_transports.link import Link

from .context import PoolContext
from .hosts import Host, Slot
from .settings import backoff_of, gave_up


class Demand(Protocol):
    def serve(self) -> None:
        """The supply changed."""

    def refused(self) -> None:
        """A full server turned a dial away."""

    def unreachable(self, error: RolloutError) -> None:
        """Every host has been given up on."""


class SlotSupply:
    def __init__(self, context: PoolContext, connectors: list[Connector], demand: Demand) -> None:
        self.hosts = [Host(each, demand.serve) for each in connectors]
        self.idle = 0
        self.revived_at = 0.0
        self.most = context.settings.size
        """The slots that it may hold. Forks can raise this above the pool's size."""
        self._context = context
        self._settings = context.settings
        self._demand = demand
        self._wanted = 0
        self._dialing = 0  # not counting probes of dead hosts, which nobody should wait for
        self._dropped = 0
        self._stopped = False
        self._closes = TaskOwner()
        context.tasks.spawn(self._expire_idle())

    @property
    def open(self) -> int:
        return sum(len(host.connector.links) for host in self.hosts)

    @property
    def ceiling(self) -> float:
        return sum(host.ceiling for host in self.hosts)

    def want(self, count: int) -> None:
        """Work towards `count` idle slots."""
        self._wanted = count
        if self._stopped:
            return
        for host in self.hosts:
            due = host.trouble and not (host.reviving or host.paused)
            if due and (count or not self.all_down):
                self._start_reviving(host, None, monotonic())
        while (
            self.idle + self._dialing < count
            and self._committed() < self.most
            and self._dialing < self._settings.options.max_handshakes
            and (ready := [host for host in self.hosts if host.can_dial])
        ):
            host = min(ready, key=lambda host: host.load)
            host.dialing += 1
            self._dialing += 1
            self._context.tasks.spawn(self._grow(host))

    @property
    def all_down(self) -> bool:
        return all(host.trouble for host in self.hosts)

    def shut_out(self) -> RolloutError | None:
        """The error, if every host has asked us to stay away for longer than we would retry."""
        patience = max(self._settings.retry.deadline, self._settings.retry.max_backoff)
        away = all(host.trouble and host.pause_left > patience for host in self.hosts)
        return self.hosts[0].trouble if away else None

    def take(self) -> Slot:
        stocked = (host for host in self.hosts if host.idle)
        slot, _ = min(stocked, key=lambda host: host.load - len(host.idle)).idle.popitem()
        self.idle -= 1
        slot.link.on_close = None
        return slot

    def give_back(self, slot: Slot, *, used: bool = True) -> None:
        slot.used |= used
        # Closing a link on a crowded host is how load returns to one that was revived.
        crowded = used and any(h.has_room and h.load + 1 < slot.host.load for h in self.hosts)
        spent = used and self._settings.options.reuse is False
        if slot.link.error or crowded or slot.is_clone or spent:
            self.discard(slot)
        else:
            self._shelve(slot)

    def adopt(self, host: Host, link: Link) -> Slot:
        """A clone's link, which was not dialled here. An idle slot gives way to it."""
        host.held += 1
        if sum(each.load for each in self.hosts) > self.most:
            self.free_one(max(self.hosts, key=lambda each: len(each.idle)))
        return Slot(host, link, is_clone=True)

    def free_one(self, host: Host) -> None:
        if host.idle:
            self._unshelve(next(iter(host.idle)))

    def discard(self, slot: Slot) -> None:
        """Close a slot that is not idle. It counts as held until the server has freed it."""
        slot.host.closing += 1
        if not self._stopped:
            self._closes.spawn(self._close(slot))

    def step_back(self, seconds: float) -> None:
        """Free every idle slot and stop dialling for a while, so that a rival can have its turn."""
        for host in self.hosts:
            host.refused_since = None
            host.pause(jittered(seconds))
            self._discard_idle(host)

    async def aclose(self) -> None:
        """Stop dialling, and close the idle links politely. The connectors drop what is left."""
        for host in self.hosts:
            self._discard_idle(host)
        self._stopped = True
        await self._context.tasks.aclose()
        await self._closes.join()
        for host in self.hosts:
            host.unpause()

    def _committed(self) -> int:
        """Slots held or on their way. The probe of a dead host goes on top, to block nobody."""
        return sum(host.held + (0 if host.trouble else host.dialing) for host in self.hosts)

    def _shelve(self, slot: Slot) -> None:
        slot.host.idle[slot] = monotonic()
        self.idle += 1
        slot.link.on_close = partial(self._on_idle_drop, slot)

    def _unshelve(self, slot: Slot) -> None:
        del slot.host.idle[slot]
        self.idle -= 1
        slot.link.on_close = None
        self.discard(slot)

    def _discard_idle(self, host: Host) -> None:
        for slot in list(host.idle):
            self._unshelve(slot)

    def _on_idle_drop(self, slot: Slot) -> None:
        self._dropped += 1
        self._unshelve(slot)

    async def _close(self, slot: Slot) -> None:
        await slot.host.connector.close(slot.link)
        slot.host.note_freed()
        self._demand.serve()

    async def _expire_idle(self) -> None:
        limit = self._settings.timeouts.idle
        while True:
            await anyio.sleep(limit / 4)
            for host in self.hosts if not self._wanted else ():
                while host.idle and next(iter(host.idle.values())) < monotonic() - limit:
                    self._unshelve(next(iter(host.idle)))

    async def _grow(self, host: Host) -> None:
        started = monotonic()
        try:
            await self._dial(host)
        except RolloutError as error:
            if not (host.reviving or self._stopped):
                self._start_reviving(host, error, started)
        finally:
            self._dialing -= 1
        self._demand.serve()

    async def _dial(self, host: Host) -> None:
        """Finish one dial that `host.dialing` already counts."""
        began = monotonic()
        try:
            link = await self._admit(host)
        except ServerFull as refusal:
            self._note_alive(host)
            host.note_refused(refusal.capacity)
            self._context.counters.refusals += 1
            log(endpoint=host.url).debug("server_full", capacity=refusal.capacity, held=host.held)
            self._demand.refused()
        except RolloutError as error:
            self._note_trouble(host, error, began)
            raise
        except Exception as error:  # whatever it is, callers are waiting for an answer
            failure = ConnectFailed(
                f"dialling raised {type(error).__name__}; check the address and proxy settings",
                permanent=True,
                endpoint=host.url,
            )
            self._note_trouble(host, failure, began)
            raise failure from error
        else:
            self._note_alive(host)
            self._land(Slot(host, link))
        finally:
            host.dialing -= 1

    async def _admit(self, host: Host) -> Link:
        host.life.require_up()
        link = await host.connector.open()
        host.answered = True
        try:
            await host.connector.prove(link)
            if link.error:
                raise link.error
        except BaseException:
            link.abort()
            raise
        return link

    def _land(self, slot: Slot) -> None:
        slot.host.note_admitted(slot.link)
        if isinstance(slot.link, HostLink):
            self._context.disk = slot.link.disk
        if self._dropped:
            self._dropped -= 1
            self._context.counters.reconnects += 1
        if sum(host.held for host in self.hosts) > self.most or slot.host.held > slot.host.limit:
            self.discard(slot)  # a probe that came in on top of a full pool
        else:
            self._shelve(slot)

    def _note_alive(self, host: Host) -> None:
        if isinstance(host.trouble, ConnectFailed):
            self.revived_at = monotonic()
            log(endpoint=host.url).info("endpoint_up")
        host.answered, host.trouble, host.given_up = True, None, False

    def _note_trouble(self, host: Host, error: RolloutError, began: float) -> None:
        # One cut during a dial is no outage, and a launcher reports its own servers.
        news = host.life.is_up and isinstance(host.trouble, LinkLost | None)
        if news and not isinstance(error, LinkLost):
            log(endpoint=host.url).warning("endpoint_down", reason=error.message)
        host.answered |= error.status is not None
        host.trouble_since = host.trouble_since if host.trouble else began
        host.trouble = error

    def _start_reviving(self, host: Host, error: RolloutError | None, since: float) -> None:
        host.reviving = True
        self._context.tasks.spawn(self._revive(host, error, since))

    async def _revive(self, host: Host, error: RolloutError | None, since: float) -> None:
        """One prober per dead host, however many callers are waiting for it."""
        policy = self._settings.retry

        def until() -> float:
            # A step that is being tried alone may block or kill the server again.
            latest = max(since, host.isolation.last_active)
            return latest + backoff_of(policy, answered=host.answered).deadline

        async def probe() -> None:
            await host.life.settled()  # a start has a timeout of its own
            if host.trouble:
                host.dialing += 1
                await self._dial(host)

        try:
            await backoff_of(policy).retry(probe, when=is_transient, failed=error, until=until)
        except RolloutError as last:
            if host.trouble:
                self._give_up(host, last)
        host.reviving = False
        self._demand.serve()

    def _give_up(self, host: Host, error: RolloutError) -> None:
        host.given_up = True
        everyone = all(each.given_up for each in self.hosts)
        rest = self._settings.retry.max_backoff if is_transient(error) or not everyone else 0
        host.pause(max(jittered(rest), getattr(error, "retry_after", None) or 0))
        if not everyone:
            return
        if is_transient(error):
            # The whole outage, which may have outlasted several callers' retries.
            error = gave_up(self._settings.retry, error, host.trouble_since, answered=host.answered)
            for each in self.hosts:
                each.given_up = False  # the next caller gets the whole policy again
        self._demand.unreachable(error)
