"""Keeps open links ready for the pool: dials the least loaded server, and retries dead ones.

Bookkeeping happens in plain methods, so cancellation cannot split it. Whatever awaits runs in a
task of the pool's own, so a caller that gives up never strands a half-open link.
"""

from collections.abc import Callable
from functools import partial
from time import monotonic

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
from .retries import backoff_of, gave_up
from .servers import Server, Slot


class SlotSupply:
    """All of a pool's slots, on all its servers: it opens them, keeps idle ones and closes them.

    It calls `on_change` when the supply changes, `on_refusal` when a full server turns a dial away,
    and `on_outage` when every server has been given up on.
    """

    def __init__(
        self,
        context: PoolContext,
        connectors: list[Connector],
        on_change: Callable[[], None],
        on_refusal: Callable[[], None],
        on_outage: Callable[[RolloutError], None],
    ) -> None:
        self.servers = [Server(each, on_change) for each in connectors]
        self.idle = 0
        self.revived_at = 0.0
        self.max_slots = context.settings.size
        """The most slots to hold. Forks can raise this above the pool's size."""
        self._context = context
        self._settings = context.settings
        self._on_change, self._on_refusal, self._on_outage = on_change, on_refusal, on_outage
        self._wanted = 0
        self._dialing = 0  # not counting probes of dead servers, which nobody should wait for
        self._dropped = 0
        self._stopped = False
        self._closes = TaskOwner()
        context.tasks.spawn(self._expire_idle())

    @property
    def open(self) -> int:
        return sum(len(server.connector.links) for server in self.servers)

    @property
    def ceiling(self) -> float:
        """The most sessions that the servers would give, as far as the pool has learned."""
        return sum(server.ceiling for server in self.servers)

    def want(self, count: int) -> None:
        """Start the dials that are needed to have `count` idle slots."""
        self._wanted = count
        if self._stopped:
            return
        for server in self.servers:
            due = server.failure and not (server.reviving or server.paused)
            if due and (count or not self.all_down):
                self._start_reviving(server, None, monotonic())
        while (
            self.idle + self._dialing < count
            and self._committed() < self.max_slots
            and self._dialing < self._settings.options.max_handshakes
            and (ready := [server for server in self.servers if server.can_dial])
        ):
            server = min(ready, key=lambda server: server.load)
            server.dialing += 1
            self._dialing += 1
            self._context.tasks.spawn(self._add_slot(server))

    @property
    def all_down(self) -> bool:
        return all(server.failure for server in self.servers)

    def long_pause_error(self) -> RolloutError | None:
        """Return an error if every server has asked for a longer pause than we would retry for."""
        retry_limit = max(self._settings.retry.deadline, self._settings.retry.max_backoff)
        away = all(server.failure and server.pause_left > retry_limit for server in self.servers)
        return self.servers[0].failure if away else None

    def take(self) -> Slot:
        """Remove an idle slot from the server with the fewest leased ones, and return it."""
        with_idle = (server for server in self.servers if server.idle)
        slot, _ = min(with_idle, key=lambda server: server.load - len(server.idle)).idle.popitem()
        self.idle -= 1
        slot.link.on_close = None
        return slot

    def give_back(self, slot: Slot, *, used: bool = True) -> None:
        """Keep a returned slot for the next lease, or close it if it must not be reused."""
        slot.used |= used
        # Closing a link on a crowded server is how load returns to one that was revived.
        crowded = used and any(h.has_room and h.load + 1 < slot.server.load for h in self.servers)
        spent = used and self._settings.options.reuse is False
        if slot.link.error or crowded or slot.is_clone or spent:
            self.discard(slot)
        else:
            self._keep_idle(slot)

    def adopt(self, server: Server, link: Link) -> Slot:
        """Make a slot for a clone's link, closing an idle one if the pool is then too large."""
        server.held += 1
        if sum(each.load for each in self.servers) > self.max_slots:
            self.free_one(max(self.servers, key=lambda each: len(each.idle)))
        return Slot(server, link, is_clone=True)

    def free_one(self, server: Server) -> None:
        if server.idle:
            self._close_idle(next(iter(server.idle)))

    def discard(self, slot: Slot) -> None:
        """Close a slot that is not idle. It counts as held until the server has freed it."""
        slot.server.closing += 1
        if not self._stopped:
            self._closes.spawn(self._close(slot))

    def yield_slots(self, seconds: float) -> None:
        """Free every idle slot and stop dialling for a while, so that another pool can go on."""
        for server in self.servers:
            server.refused_since = None
            server.pause(jittered(seconds))
            self._close_all_idle(server)

    async def aclose(self) -> None:
        """Stop dialling, and close the idle links in order. The connectors drop what is left."""
        for server in self.servers:
            self._close_all_idle(server)
        self._stopped = True
        await self._context.tasks.aclose()
        await self._closes.join()
        for server in self.servers:
            server.unpause()

    def _committed(self) -> int:
        """Count the slots held or being dialled, apart from the probes of dead servers."""
        return sum(each.held + (0 if each.failure else each.dialing) for each in self.servers)

    def _keep_idle(self, slot: Slot) -> None:
        slot.server.idle[slot] = monotonic()
        self.idle += 1
        slot.link.on_close = partial(self._on_idle_drop, slot)

    def _close_idle(self, slot: Slot) -> None:
        del slot.server.idle[slot]
        self.idle -= 1
        slot.link.on_close = None
        self.discard(slot)

    def _close_all_idle(self, server: Server) -> None:
        for slot in list(server.idle):
            self._close_idle(slot)

    def _on_idle_drop(self, slot: Slot) -> None:
        self._dropped += 1
        self._close_idle(slot)

    async def _close(self, slot: Slot) -> None:
        await slot.server.connector.close(slot.link)
        slot.server.note_freed()
        self._on_change()

    async def _expire_idle(self) -> None:
        limit = self._settings.timeouts.idle
        while True:
            await anyio.sleep(limit / 4)
            for server in self.servers if not self._wanted else ():
                while server.idle and next(iter(server.idle.values())) < monotonic() - limit:
                    self._close_idle(next(iter(server.idle)))

    async def _add_slot(self, server: Server) -> None:
        started = monotonic()
        try:
            await self._dial(server)
        except RolloutError as error:
            if not (server.reviving or self._stopped):
                self._start_reviving(server, error, started)
        finally:
            self._dialing -= 1
        self._on_change()

    async def _dial(self, server: Server) -> None:
        """Finish one dial that `server.dialing` already counts."""
        began = monotonic()
        try:
            link = await self._open_link(server)
        except ServerFull as refusal:
            self._note_alive(server)
            server.note_refused(refusal.capacity)
            self._context.counters["refusals"] += 1
            log(endpoint=server.url).debug(
                "server_full", capacity=refusal.capacity, held=server.held
            )
            self._on_refusal()
        except RolloutError as error:
            self._note_failure(server, error, began)
            raise
        except Exception as error:  # callers are waiting, so every error must reach them
            failure = ConnectFailed(
                f"dialling raised {type(error).__name__}; check the address and proxy settings",
                permanent=True,
                endpoint=server.url,
            )
            self._note_failure(server, failure, began)
            raise failure from error
        else:
            self._note_alive(server)
            self._accept_slot(Slot(server, link))
        finally:
            server.dialing -= 1

    async def _open_link(self, server: Server) -> Link:
        server.lifecycle.require_up()
        link = await server.connector.open()
        server.answered = True
        try:
            await server.connector.prove(link)
            if link.error:
                raise link.error
        except BaseException:
            link.abort()
            raise
        return link

    def _accept_slot(self, slot: Slot) -> None:
        slot.server.note_admitted(slot.link)
        if isinstance(slot.link, HostLink):
            self._context.disk = slot.link.disk
        if self._dropped:
            self._dropped -= 1
            self._context.counters["reconnects"] += 1
        held = sum(server.held for server in self.servers)
        if held > self.max_slots or slot.server.held > slot.server.limit:
            self.discard(slot)  # a probe that came in on top of a full pool
        else:
            self._keep_idle(slot)

    def _note_alive(self, server: Server) -> None:
        if isinstance(server.failure, ConnectFailed):
            self.revived_at = monotonic()
            log(endpoint=server.url).info("endpoint_up")
        server.answered, server.failure, server.given_up = True, None, False

    def _note_failure(self, server: Server, error: RolloutError, began: float) -> None:
        # One cut during a dial is no outage, and a launcher reports its own servers.
        is_new_outage = server.lifecycle.is_up and isinstance(server.failure, LinkLost | None)
        if is_new_outage and not isinstance(error, LinkLost):
            log(endpoint=server.url).warning("endpoint_down", reason=error.message)
        server.answered |= error.status is not None
        server.failing_since = server.failing_since if server.failure else began
        server.failure = error

    def _start_reviving(self, server: Server, error: RolloutError | None, since: float) -> None:
        server.reviving = True
        self._context.tasks.spawn(self._revive(server, error, since))

    async def _revive(self, server: Server, error: RolloutError | None, since: float) -> None:
        """Probe a dead server until it answers or the retry policy ends, once for all callers."""
        policy = self._settings.retry

        def until() -> float:
            # A step that is being tried alone may block or kill the server again.
            latest = max(since, server.isolation.last_active)
            return latest + backoff_of(policy, answered=server.answered).deadline

        async def probe() -> None:
            await server.lifecycle.settled()  # a start has a timeout of its own
            if server.failure:
                server.dialing += 1
                await self._dial(server)

        try:
            await backoff_of(policy).retry(probe, when=is_transient, failed=error, until=until)
        except RolloutError as last:
            if server.failure:
                self._give_up(server, last)
        server.reviving = False
        self._on_change()

    def _give_up(self, server: Server, error: RolloutError) -> None:
        server.given_up = True
        everyone = all(each.given_up for each in self.servers)
        rest = self._settings.retry.max_backoff if is_transient(error) or not everyone else 0
        server.pause(max(jittered(rest), getattr(error, "retry_after", None) or 0))
        if not everyone:
            return
        if is_transient(error):
            # The whole outage, which may have outlasted several callers' retries.
            error = gave_up(
                self._settings.retry, error, server.failing_since, answered=server.answered
            )
            for each in self.servers:
                each.given_up = False  # the next caller gets the whole policy again
        self._on_outage(error)
