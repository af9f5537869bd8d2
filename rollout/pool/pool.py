"""`Pool`: leases env sessions to callers, and steps batches of them together."""

import itertools
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Self

from rollout_envs.adapters.adapter import Adapter
from rollout_transports.concurrency import uninterrupted
from rollout_transports.errors import RolloutError, UsageError
from rollout_transports.messages import Kind, StepResult
from rollout_transports.relay import FaultRelay

from ..options import EnvOptions, accepts, require_counts
from .channel import run_batch
from .context import PoolContext, PoolStats
from .env_settings import EnvSettings, pooled_connector_for
from .lender import Lender
from .retries import ask_with_retries
from .session import Session
from .shared_starts import SharedStarts
from .targets import Targets


class Pool:
    """Up to `size` env sessions on one or more servers. Open it with `async with`.

    Args:
        endpoints: A URL, `owner/space`, `./folder`, `gym:ID`, `builtin:NAME`, `docker:IMAGE`, an
            `Endpoint`, `Local`, `Command` or `Docker`, or a list of replicas of one env.
        size: The most sessions to hold at once.
        **options: How to reach the env, such as `adapter`, `resume`, `reuse`, `timeouts`, `retry`
            and `chaos`. The reference lists them all.

    Raises:
        UsageError: An argument is bad.
        ConnectFailed: On entering, a server could not be started or woken.
    """

    @accepts(EnvOptions)
    def __init__(self, endpoints: Targets, *, size: int, **options: Any) -> None:
        self._set_up(EnvSettings.of(endpoints, size=size, **options))

    @classmethod
    def from_settings(cls, settings: EnvSettings) -> Self:
        """Make a pool from settings that have been checked."""
        pool = cls.__new__(cls)
        pool._set_up(settings)
        return pool

    def _set_up(self, settings: EnvSettings) -> None:
        self.context = PoolContext(settings)
        self._stack: AsyncExitStack | None = None
        self._lender: Lender | None = None
        self._starts: SharedStarts | None = None

    @property
    def size(self) -> int:
        """The most sessions that the pool holds at once."""
        return self.context.settings.size

    @property
    def adapter(self) -> Adapter:
        """The adapter in use: the one given, or else the env's own, or else the generic one."""
        return self.context.settings.adapter

    async def __aenter__(self) -> Self:
        if self._stack is not None:
            raise UsageError("the pool is already open; enter it once")
        context, settings = self.context, self.context.settings
        self._stack = stack = AsyncExitStack()
        try:
            endpoints = context.endpoints = await stack.enter_async_context(settings.open_targets())
            if chaos := settings.options.chaos:
                relays = [FaultRelay(each, rate=chaos, seed=n) for n, each in enumerate(endpoints)]
                urls = [(await stack.enter_async_context(relay)).url for relay in relays]
                endpoints = [each.derive(url=urls[n]) for n, each in enumerate(endpoints)]
            connectors = [pooled_connector_for(endpoint, settings) for endpoint in endpoints]
        except BaseException:
            await self.__aexit__()
            raise
        for connector in connectors:
            stack.push_async_callback(connector.aclose)
        self._lender = Lender(context, connectors)
        stack.push_async_callback(self._lender.queue.supply.aclose)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        stack, self._stack = self._stack, None
        lender, self._lender, self._starts = self._lender, None, None
        if lender is not None:
            lender.close()
        if stack is not None:
            await uninterrupted(stack.aclose())

    @asynccontextmanager
    async def session(self) -> AsyncIterator[Session]:
        """Lease one session for an `async with` block, waiting for a free one.

        Raises `PoolTimeout` if none comes free, `ConnectFailed` or `AuthFailed` if no server can
        be used, and `EnvError` if a server keeps failing to build the env.
        """
        lender = self.lender
        channels = await lender.lease(1)
        try:
            yield Session(channels[0], lender)
        finally:
            lender.release(channels)

    @asynccontextmanager
    async def sessions(self, count: int) -> AsyncIterator[list[Session]]:
        """Lease a list of `count` sessions, whole or not at all.

        Raises as `session` does, and `UsageError` if the pool's limits are below `count`.
        """
        if count != 0:
            require_counts(count=count)
        lender = self.lender
        channels = await lender.lease(count)
        try:
            yield [Session(channel, lender) for channel in channels]
        finally:
            lender.release(channels)

    async def gather_resets(
        self, sessions: Iterable[Session], arguments: Iterable[Mapping[str, Any]] | None = None
    ) -> list[StepResult | RolloutError]:
        """Reset the `sessions` together, each with its dict of `arguments`.

        Returns each one's result or error, in order. Raises `UsageError` if they do not pair up.
        """
        sessions = list(sessions)
        given = [{}] * len(sessions) if arguments is None else arguments
        return await self._gather("reset", sessions, given)

    async def gather_steps(
        self, sessions: Iterable[Session], actions: Iterable[Any]
    ) -> list[StepResult | RolloutError]:
        """Step the `sessions` together, each with one of the `actions`.

        Returns each one's result or error, in order. Raises `UsageError` if they do not pair up.
        """
        return await self._gather("step", sessions, actions)

    async def schema(self) -> dict[str, Any] | None:
        """Return the server's `/schema`, for `Adapter.instructions`, or `None` if it has none.

        Each endpoint is asked in turn. Raises `ConnectFailed` if none answers.
        """
        servers = self.lender.servers
        turns = itertools.cycle([server for server in servers if server.lifecycle.is_up] or servers)
        return await ask_with_retries(
            self.context.settings.retry,
            lambda: next(turns).connector.schema(),
            answered=any(server.answered for server in servers),
        )

    def stats(self) -> PoolStats:
        """Return the pool's counts so far. They can still be read after it has closed."""
        if self._lender is None:
            return PoolStats(**self.context.counters)
        queue = self._lender.queue
        now = {"open": queue.supply.open, "leased": queue.leased, "waiting": queue.waiting}
        return PoolStats(**self.context.counters, **now)

    def __repr__(self) -> str:
        stats, where = self.stats(), self.context.settings.label
        return (
            f"<Pool {where}: {stats.leased} of {self.size} leased, "
            f"{stats.open} open, {stats.waiting} waiting>"
        )

    @property
    def lender(self) -> Lender:
        """The object that leases the sessions. Raises `UsageError` unless the pool is open."""
        if self._lender is None:
            raise UsageError("the pool is not open; use it inside `async with Pool(...) as pool`")
        return self._lender

    @property
    def starts(self) -> SharedStarts:
        """The groups whose episodes share a start. Raises `UsageError` unless the pool is open."""
        self._starts = self._starts or SharedStarts(self.lender)
        return self._starts

    async def _gather(
        self, kind: Kind, sessions: Iterable[Session], arguments: Iterable[Any]
    ) -> list[StepResult | RolloutError]:
        if isinstance(arguments, Mapping):
            raise UsageError(f"give a list with one {kind} for each session, not a single dict")
        channels, arguments = [session.channel for session in sessions], list(arguments)
        if len(channels) != len(arguments):
            raise UsageError(
                f"there are {len(channels)} sessions and {len(arguments)} {kind}s; pair them up"
            )
        if len(set(channels)) != len(channels):
            raise UsageError("a session is in the batch twice; give each once")
        return await run_batch([kind] * len(channels), channels, arguments)
