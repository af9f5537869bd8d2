"""The pool's public face: opening, leasing, batches and closing."""

import itertools
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict
from typing import Any, Literal, Self, TypeAlias

from rollout_envs.adapter import Adapter
from rollout_envs.registry import AdapterLike
from rollout_transports.concurrency import uninterrupted
from rollout_transports.connect import connector_for
from rollout_transports.errors import RolloutError, UsageError
from rollout_transports.link import MAX_REPLY_BYTES
from rollout_transports.messages import Kind, StepResult

from .channel import Channel
from .context import PoolContext
from .lease import Lease
from .lease_queue import LeaseQueue
from .requests import run_batch
from .session import Session
from .settings import RetryPolicy, Timeouts, link_settings, require_counts, retry
from .stats import PoolStats
from .supply import is_transient
from .targets import Targets, adapter_for, open_targets, parse_targets

Resume: TypeAlias = Literal["attach", "replay", "off"]


class Pool:
    """Up to `size` env sessions on one or more servers. Open it with `async with`.

    `resume` says how an episode goes on after its link drops. `reuse=False` gives every lease a
    new socket, and so a new env instance. `max_handshakes` bounds simultaneous connection attempts.
    """

    def __init__(
        self,
        endpoints: Targets,
        *,
        size: int,
        adapter: AdapterLike = None,
        resume: Resume | None = None,
        retry: RetryPolicy | None = None,
        timeouts: Timeouts | None = None,
        transport: Literal["ws", "http"] = "ws",
        reuse: bool = True,
        max_handshakes: int = 64,
        max_reply_bytes: int = MAX_REPLY_BYTES,
    ) -> None:
        require_counts(size=size, max_handshakes=max_handshakes, max_reply_bytes=max_reply_bytes)
        if resume not in (None, "attach", "replay", "off"):
            raise UsageError(f"resume is {resume!r}; use 'attach', 'replay' or 'off'")
        self._targets = parse_targets(endpoints)
        adapter, timeouts = adapter_for(self._targets, adapter), timeouts or Timeouts()
        self._context = PoolContext(
            size=size,
            adapter=adapter,
            replay=resume == "replay" or (resume != "off" and adapter.replayable),
            retry=retry or RetryPolicy(),
            timeouts=timeouts,
            reuse=reuse,
            max_handshakes=max_handshakes,
            links=link_settings(
                adapter,
                timeouts,
                transport=transport,
                attach=resume == "attach",
                max_reply_bytes=max_reply_bytes,
            ),
        )
        self._stack: AsyncExitStack | None = None
        self._queue: LeaseQueue | None = None
        self._channels: set[Channel] = set()
        self._numbers = itertools.count(1)

    @property
    def size(self) -> int:
        return self._context.size

    @property
    def adapter(self) -> Adapter:
        return self._context.adapter

    async def __aenter__(self) -> Self:
        if self._stack is not None:
            raise UsageError("the pool is already open; enter it once")
        context = self._context
        self._stack = stack = AsyncExitStack()
        try:
            opening = open_targets(self._targets, context.adapter, context.timeouts)
            endpoints = await stack.enter_async_context(opening)
            connectors = [connector_for(endpoint, context.links) for endpoint in endpoints]
        except BaseException:
            await self.__aexit__()
            raise
        for connector in connectors:
            stack.push_async_callback(connector.aclose)
        self._queue = LeaseQueue(context, connectors)
        stack.push_async_callback(self._queue.supply.aclose)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        stack, self._stack = self._stack, None
        queue, self._queue = self._queue, None
        if queue is not None:
            queue.close()
            self._release(list(self._channels))
        if stack is not None:
            await uninterrupted(stack.aclose())

    @asynccontextmanager
    async def session(self) -> AsyncIterator[Session]:
        """Lease one session, waiting for a free one."""
        channels = await self._lease(1)
        try:
            yield Session(channels[0])
        finally:
            self._release(channels)

    @asynccontextmanager
    async def sessions(self, count: int) -> AsyncIterator[list[Session]]:
        """Lease `count` sessions, whole or not at all."""
        channels = await self._lease(count)
        try:
            yield [Session(channel) for channel in channels]
        finally:
            self._release(channels)

    async def gather_resets(
        self, sessions: Iterable[Session], arguments: Iterable[Mapping[str, Any]] | None = None
    ) -> list[StepResult | RolloutError]:
        """Reset each session with its arguments. Each item is its result or its error."""
        sessions = list(sessions)
        given = [{}] * len(sessions) if arguments is None else arguments
        return await self._gather("reset", sessions, given)

    async def gather_steps(
        self, sessions: Iterable[Session], actions: Iterable[Any]
    ) -> list[StepResult | RolloutError]:
        """Step each session with its action. Each item is its result or its error."""
        return await self._gather("step", sessions, actions)

    async def schema(self) -> dict[str, Any] | None:
        """The server's `/schema`, for `Adapter.instructions`, or `None` if it has none."""
        try:
            return await self._fetch_json("/schema")
        except RolloutError as error:
            if error.status == 404:
                return None
            raise

    def stats(self) -> PoolStats:
        totals, queue = asdict(self._context.counters), self._queue
        if queue is None:
            return PoolStats(**totals)
        return PoolStats(
            **totals, open=queue.supply.open, leased=queue.leased, waiting=queue.waiting
        )

    def __repr__(self) -> str:
        stats, where = self.stats(), ", ".join(target.url for target in self._targets)
        return (
            f"<Pool {where}: {stats.leased} of {self.size} leased, "
            f"{stats.open} open, {stats.waiting} waiting>"
        )

    def _opened(self) -> LeaseQueue:
        if self._queue is None:
            raise UsageError("the pool is not open; use it inside `async with Pool(...) as pool`")
        return self._queue

    async def _lease(self, count: int) -> list[Channel]:
        if count != 0:
            require_counts(count=count)
        queue = self._opened()
        slots = await queue.lease(count)
        if queue is not self._queue:
            raise UsageError("the pool was closed during the wait for a session")
        channels = [
            Channel(self._context, Lease(queue, slot), next(self._numbers)) for slot in slots
        ]
        self._channels.update(channels)
        return channels

    def _release(self, channels: list[Channel]) -> None:
        for channel in channels:
            self._channels.discard(channel)
            channel.release()

    async def _gather(
        self, kind: Kind, sessions: Iterable[Session], arguments: Iterable[Any]
    ) -> list[StepResult | RolloutError]:
        if isinstance(arguments, Mapping):
            raise UsageError(f"give a list with one {kind} for each session, not a single dict")
        channels, arguments = [session._channel for session in sessions], list(arguments)
        if len(channels) != len(arguments):
            raise UsageError(
                f"there are {len(channels)} sessions and {len(arguments)} {kind}s; pair them up"
            )
        if len(set(channels)) != len(channels):
            raise UsageError("a session is in the batch twice; give each once")
        return await run_batch(kind, channels, arguments)

    async def _fetch_json(self, path: str, body: bytes | None = None) -> dict[str, Any]:
        """A read-only HTTP request, to each endpoint in turn until one answers."""
        hosts = self._opened().supply.hosts
        turns = itertools.cycle(hosts)
        policy = self._context.retry
        if not any(host.answered for host in hosts):
            policy = policy.model_copy(
                update={"deadline": min(policy.deadline, policy.first_contact)}
            )
        return await retry(
            policy, lambda: next(turns).connector.http.fetch_json(path, body), when=is_transient
        )
