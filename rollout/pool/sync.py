"""`SyncPool`: the pool without `await`. Its I/O has a thread, so pings go on while you compute."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

from rollout_envs.adapters.adapter import Adapter
from rollout_transports.errors import RolloutError, UsageError
from rollout_transports.loop_thread import LoopThread
from rollout_transports.messages import StepResult

from ..options import EnvOptions, accepts
from .context import PoolStats
from .env_settings import EnvSettings
from .pool import Pool
from .session import Session
from .targets import Targets, as_targets


class SyncSession:
    """A `Session` without `await`. Get it from `SyncPool.session` or `SyncPool.sessions`."""

    __slots__ = ("_thread", "inner")

    def __init__(self, session: Session, thread: LoopThread) -> None:
        self.inner = session
        self._thread = thread

    @property
    def endpoint(self) -> str:
        """The server that the session is on. A recovery can move it."""
        return self.inner.endpoint

    def reset(self, /, **arguments: Any) -> StepResult:
        """Start an episode, and return the first observation. See `Session.reset`."""
        return self._thread.run(partial(self.inner.reset, **arguments))

    def step(self, action: Any) -> StepResult:
        """Send an action, and return the env's reply. See `Session.step`."""
        return self._thread.run(self.inner.step, action)

    def state(self) -> Any:
        """Return the env's state. See `Session.state`."""
        return self._thread.run(self.inner.state)

    @contextmanager
    def fork(self, n: int, *, by: Literal["replay"] | None = None) -> Iterator[list["SyncSession"]]:
        """Lease `n` copies of this session for a `with` block. See `Session.fork`."""
        with _leased(self._thread, self.inner.fork(n, by=by)) as forks:
            yield forks

    def __repr__(self) -> str:
        return repr(self.inner).replace("<", "<Sync", 1)


class SyncPool:
    """A `Pool` without `await`, with the same arguments, results and errors.

    It opens on first use. Leave its `with` block or call `close`.
    """

    @accepts(EnvOptions)
    def __init__(self, endpoints: Targets, *, size: int, **options: Any) -> None:
        self._set_up(Pool(endpoints, size=size, **options))

    @classmethod
    def from_settings(cls, settings: EnvSettings) -> Self:
        """Make a pool from settings that have been checked."""
        pool = cls.__new__(cls)
        pool._set_up(Pool.from_settings(settings))
        return pool

    def _set_up(self, inner: Pool) -> None:
        self.inner = inner
        self._lock = threading.Lock()
        self._thread: LoopThread | None = None

    @property
    def size(self) -> int:
        """The most sessions that the pool holds at once."""
        return self.inner.size

    @property
    def adapter(self) -> Adapter:
        """The adapter in use. See `Pool.adapter`."""
        return self.inner.adapter

    def __enter__(self) -> Self:
        self.thread()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Free every session, and stop the servers that the pool started."""
        if self._thread is not None:
            self._thread.close()

    @contextmanager
    def session(self) -> Iterator[SyncSession]:
        """Lease one session for a `with` block. See `Pool.session`."""
        with self.sessions(1) as [session]:
            yield session

    @contextmanager
    def sessions(self, count: int) -> Iterator[list[SyncSession]]:
        """Lease `count` sessions, all or none. See `Pool.sessions`."""
        with _leased(self.thread(), self.inner.sessions(count)) as sessions:
            yield sessions

    def gather_resets(
        self, sessions: Iterable[SyncSession], arguments: Iterable[Mapping[str, Any]] | None = None
    ) -> list[StepResult | RolloutError]:
        """Reset several sessions together. See `Pool.gather_resets`."""
        inner = [each.inner for each in sessions]
        return self.thread().run(self.inner.gather_resets, inner, _to_list(arguments))

    def gather_steps(
        self, sessions: Iterable[SyncSession], actions: Iterable[Any]
    ) -> list[StepResult | RolloutError]:
        """Step several sessions together. See `Pool.gather_steps`."""
        inner = [each.inner for each in sessions]
        return self.thread().run(self.inner.gather_steps, inner, _to_list(actions))

    def schema(self) -> dict[str, Any] | None:
        """Return the server's `/schema`, or `None`. See `Pool.schema`."""
        return self.thread().run(self.inner.schema)

    def stats(self) -> PoolStats:
        """Return the pool's counts so far. See `Pool.stats`."""
        return self.inner.stats()

    def __repr__(self) -> str:
        return repr(self.inner).replace("<", "<Sync", 1)

    def shared_settings(self) -> EnvSettings:
        """Return settings for a pool on another thread, to use the servers that this started."""
        settings = self.inner.context.settings
        if self._thread is None or settings.own_copies:
            return settings
        endpoints = self._thread.run(self.inner.lender.endpoints_to_share)
        return replace(settings, targets=as_targets(endpoints))

    def thread(self) -> LoopThread:
        """Return the thread on which the pool is open, opening it first if need be."""
        with self._lock:
            if self._thread is None:
                self._thread = LoopThread.holding(self.inner)
            return self._thread


@contextmanager
def _leased(
    thread: LoopThread, lease: AbstractAsyncContextManager[list[Session]]
) -> Iterator[list[SyncSession]]:
    # The stack exists first, so a lease that is granted just as Ctrl-C lands is still returned.
    stack = AsyncExitStack()
    try:
        yield [SyncSession(each, thread) for each in thread.run(stack.enter_async_context, lease)]
    finally:
        with suppress(UsageError):  # a closed pool has taken them back already
            thread.run(stack.aclose)


def _to_list(items: Any) -> Any:
    """Turn an iterator into a list on the caller's thread, since it may be calling a model."""
    return list(items) if isinstance(items, Iterator) else items
