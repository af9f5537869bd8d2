"""The pool's public face: opening, leasing, batches and closing."""

import itertools
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import asdict
from typing import Any, Self

from rollout_envs.adapters.adapter import Adapter
from rollout_envs.adapters.registry import AdapterLike
from rollout_transports.concurrency import uninterrupted
from rollout_transports.endpoint import Endpoint, derive
from rollout_transports.errors import RolloutError, UsageError
from rollout_transports.link import MAX_REPLY_BYTES
from rollout_transports.messages import Kind, StepResult
from rollout_transports.relay import FaultRelay
from rollout_transports.wire.shape import WireLike

from .arguments import require_counts
from .context import PoolContext, PoolStats
from .env_settings import MAX_HANDSHAKES, EnvSettings, Resume, Transport, pooled_connector_for
from .lease_queue import LeaseQueue
from .lender import Lender
from .requests import run_batch
from .session import Session, channel_of
from .settings import RetryPolicy, Timeouts, ask_patiently
from .targets import Targets
from .twins import Starts


class Pool:
    """Up to `size` env sessions on one or more servers. Open it with `async with`.

    Args:
        endpoints: A URL, `owner/space`, `./folder`, `builtin:NAME`, `docker:IMAGE`, an `Endpoint`,
            `Local`, `Command` or `Docker`, or a list of these that are replicas of one env.
        size: The most sessions to hold at once.
        adapter: An `Adapter`, its class or its name, or an OpenEnv client class.
        resume: How an episode goes on after its link drops. By default rollout's host keeps it,
            and elsewhere it is replayed, if the adapter allows that.
        retry: How long to keep trying a server that does not answer.
        timeouts: How long to wait for a connection, a reply and a free session.
        transport: `"ws"` or `"http"`. By default it is found out at first contact.
        wire: The shape of a server written by hand, where it cannot be read from the server.
        reuse: Whether one env instance may play several episodes. By default a stock server's may,
            and rollout's host gives each episode a new process and new files. True has the host
            keep both, for speed. False gives every lease a new socket, on any server.
        max_handshakes: The most connection attempts at once.
        max_reply_bytes: A longer reply is a `ProtocolError`.

    Raises:
        UsageError: An argument is bad.
        ConnectFailed: On entering, a server could not be started or woken.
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
        transport: Transport | None = None,
        wire: WireLike = None,
        reuse: bool | None = None,
        max_handshakes: int = MAX_HANDSHAKES,
        max_reply_bytes: int = MAX_REPLY_BYTES,
    ) -> None:
        self._set_up(
            EnvSettings.of(
                endpoints,
                size=size,
                adapter=adapter,
                resume=resume,
                retry=retry,
                timeouts=timeouts,
                transport=transport,
                wire=wire,
                reuse=reuse,
                max_handshakes=max_handshakes,
                max_reply_bytes=max_reply_bytes,
            )
        )

    def _set_up(self, settings: EnvSettings) -> None:
        self._context = PoolContext(settings)
        self._stack: AsyncExitStack | None = None
        self._lender: Lender | None = None

    @property
    def size(self) -> int:
        """The most sessions that it holds at once."""
        return self._context.settings.size

    @property
    def adapter(self) -> Adapter:
        """The adapter in use: the one given, or else the env's own, or else the generic one."""
        return self._context.settings.adapter

    async def __aenter__(self) -> Self:
        if self._stack is not None:
            raise UsageError("the pool is already open; enter it once")
        context, settings = self._context, self._context.settings
        self._stack = stack = AsyncExitStack()
        try:
            endpoints = context.endpoints = await stack.enter_async_context(settings.open_targets())
            if settings.chaos:
                endpoints = await _behind_relays(stack, endpoints, settings.chaos)
            connectors = [pooled_connector_for(endpoint, settings) for endpoint in endpoints]
        except BaseException:
            await self.__aexit__()
            raise
        for connector in connectors:
            stack.push_async_callback(connector.aclose)
        self._lender = Lender(context, LeaseQueue(context, connectors))
        self._starts = Starts(self._lender)
        stack.push_async_callback(self._lender.queue.supply.aclose)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        stack, self._stack = self._stack, None
        lender, self._lender = self._lender, None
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
        lender = self._lending()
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
        lender = self._lending()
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
        """The server's `/schema`, for `Adapter.instructions`, or `None` if it has none.

        Each endpoint is asked in turn. Raises `ConnectFailed` if none answers.
        """
        hosts = self._opened().supply.hosts
        turns = itertools.cycle([host for host in hosts if host.life.is_up] or hosts)
        return await ask_patiently(
            self._context.settings.retry,
            lambda: next(turns).connector.schema(),
            answered=any(host.answered for host in hosts),
        )

    def stats(self) -> PoolStats:
        """Its counts so far. They outlast the pool's closing."""
        totals, queue = asdict(self._context.counters), self._lender.queue if self._lender else None
        if queue is None:
            return PoolStats(**totals)
        return PoolStats(
            **totals, open=queue.supply.open, leased=queue.leased, waiting=queue.waiting
        )

    def __repr__(self) -> str:
        stats, where = self.stats(), self._context.settings.label
        return (
            f"<Pool {where}: {stats.leased} of {self.size} leased, "
            f"{stats.open} open, {stats.waiting} waiting>"
        )

    def _opened(self) -> LeaseQueue:
        return self._lending().queue

    def _lending(self) -> Lender:
        if self._lender is None:
            raise UsageError("the pool is not open; use it inside `async with Pool(...) as pool`")
        return self._lender

    async def _gather(
        self, kind: Kind, sessions: Iterable[Session], arguments: Iterable[Any]
    ) -> list[StepResult | RolloutError]:
        if isinstance(arguments, Mapping):
            raise UsageError(f"give a list with one {kind} for each session, not a single dict")
        channels, arguments = [channel_of(session) for session in sessions], list(arguments)
        if len(channels) != len(arguments):
            raise UsageError(
                f"there are {len(channels)} sessions and {len(arguments)} {kind}s; pair them up"
            )
        if len(set(channels)) != len(channels):
            raise UsageError("a session is in the batch twice; give each once")
        return await run_batch(kind, channels, arguments)


def pool_for(settings: EnvSettings) -> Pool:
    pool = Pool.__new__(Pool)
    pool._set_up(settings)
    return pool


def context_of(pool: Pool) -> PoolContext:
    """What the other modules need from a pool, kept off the public class."""
    if not isinstance(pool, Pool):
        raise UsageError(f"this needs a Pool, not {type(pool).__name__}")
    return pool._context


def ceiling_of(pool: Pool) -> float:
    """The most sessions that its servers would give it, as far as it has learnt."""
    return sum(host.ceiling for host in pool._opened().supply.hosts)


def why_one_at_a_time(pool: Pool) -> str | None:
    return next(
        filter(None, (h.connector.one_at_a_time for h in pool._opened().supply.hosts)), None
    )


async def plays_one_at_a_time(pool: Pool) -> bool:
    """Whether a server of it keeps one env for all callers. It makes first contact to find out."""
    for host in pool._opened().supply.hosts:
        with suppress(RolloutError):  # a server that is down is for the leases to report
            await ask_patiently(pool._context.settings.retry, host.connector.learn)
    return why_one_at_a_time(pool) is not None


async def settle(pool: Pool) -> None:
    """Leave its servers fit for another pool."""
    for host in pool._opened().supply.hosts:
        await host.connector.settle()


async def endpoints_to_share(pool: Pool) -> list[Endpoint]:
    """Its endpoints, for other processes to divide. One with a single env allows one session."""
    endpoints = [derive(each) for each in pool._context.endpoints]
    for endpoint, host in zip(endpoints, pool._opened().supply.hosts, strict=True):
        await host.life.hand_over(restarts=True)
        await ask_patiently(pool._context.settings.retry, host.connector.learn)
        # Over HTTP, another process could take a restarted server for the one that it was using.
        host.life.restarts = host.connector.settings.transport != "http"
        if host.connector.one_at_a_time:
            endpoint.max_sessions = 1
    return endpoints


def starts_of(pool: Pool) -> Starts:
    require_open(pool)
    return pool._starts


def require_open(pool: Pool) -> None:
    pool._opened()


async def _behind_relays(
    stack: AsyncExitStack, endpoints: list[Endpoint], rate: float
) -> list[Endpoint]:
    relayed = []
    for seed, endpoint in enumerate(endpoints):
        relay = await stack.enter_async_context(FaultRelay(endpoint, rate=rate, seed=seed))
        relayed.append(derive(endpoint, url=relay.url))
    return relayed
