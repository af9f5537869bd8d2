"""The pool without `await`. Its I/O has its own thread, so keepalive goes on while you compute."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial, wraps
from typing import Any, Concatenate, Literal, ParamSpec, Self

from rollout_envs.adapters.adapter import Adapter
from rollout_transports.errors import RolloutError, UsageError
from rollout_transports.loop_thread import LoopThread
from rollout_transports.messages import StepResult

from .context import PoolStats
from .env_settings import EnvSettings
from .pool import Pool, context_of, endpoints_to_share
from .session import Session
from .targets import parse_targets

P = ParamSpec("P")


def _signature_of(
    model: Callable[Concatenate[Any, P], None],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Show a method that passes its arguments on to `model` as taking that one's."""
    return wraps(model, assigned=["__annotations__"])


class SyncSession:
    """A `Session` without `await`. Get it from `SyncPool.session` or `SyncPool.sessions`."""

    __slots__ = ("_session", "_thread")

    def __init__(self, session: Session, thread: LoopThread) -> None:
        self._session = session
        self._thread = thread

    @property
    def endpoint(self) -> str:
        """See `Session.endpoint`."""
        return self._session.endpoint

    def reset(self, /, **arguments: Any) -> StepResult:
        """See `Session.reset`."""
        return self._thread.run(partial(self._session.reset, **arguments))

    def step(self, action: Any) -> StepResult:
        """See `Session.step`."""
        return self._thread.run(self._session.step, action)

    def state(self) -> Any:
        """See `Session.state`."""
        return self._thread.run(self._session.state)

    @contextmanager
    def fork(self, n: int, *, by: Literal["replay"] | None = None) -> Iterator[list["SyncSession"]]:
        """See `Session.fork`."""
        with _leased(self._thread, self._session.fork(n, by=by)) as forks:
            yield forks

    def __repr__(self) -> str:
        return repr(self._session).replace("<", "<Sync", 1)


class SyncPool:
    """A `Pool` without `await`, with the same arguments, results and errors.

    It opens on first use. Leave its `with` block or call `close`.
    """

    @_signature_of(Pool.__init__)
    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._pool = Pool(*arguments, **options)
        self._lock = threading.Lock()
        self._thread: LoopThread | None = None

    @property
    def size(self) -> int:
        """See `Pool.size`."""
        return self._pool.size

    @property
    def adapter(self) -> Adapter:
        """See `Pool.adapter`."""
        return self._pool.adapter

    def __enter__(self) -> Self:
        self._opened()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Free every session, and stop the servers that the pool started."""
        if self._thread is not None:
            self._thread.close()

    @contextmanager
    def session(self) -> Iterator[SyncSession]:
        """See `Pool.session`."""
        with self.sessions(1) as [session]:
            yield session

    @contextmanager
    def sessions(self, count: int) -> Iterator[list[SyncSession]]:
        """See `Pool.sessions`."""
        with _leased(self._opened(), self._pool.sessions(count)) as sessions:
            yield sessions

    def gather_resets(
        self, sessions: Iterable[SyncSession], arguments: Iterable[Mapping[str, Any]] | None = None
    ) -> list[StepResult | RolloutError]:
        """See `Pool.gather_resets`."""
        inner = [each._session for each in sessions]
        return self._opened().run(self._pool.gather_resets, inner, _drawn(arguments))

    def gather_steps(
        self, sessions: Iterable[SyncSession], actions: Iterable[Any]
    ) -> list[StepResult | RolloutError]:
        """See `Pool.gather_steps`."""
        inner = [each._session for each in sessions]
        return self._opened().run(self._pool.gather_steps, inner, _drawn(actions))

    def schema(self) -> dict[str, Any] | None:
        """See `Pool.schema`."""
        return self._opened().run(self._pool.schema)

    def stats(self) -> PoolStats:
        """See `Pool.stats`."""
        return self._pool.stats()

    def __repr__(self) -> str:
        return repr(self._pool).replace("<", "<Sync", 1)

    def _opened(self) -> LoopThread:
        with self._lock:
            if self._thread is None:
                self._thread = LoopThread.holding(self._pool)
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


def inner_session(session: SyncSession) -> Session:
    return session._session


def inner_pool(pool: SyncPool) -> Pool:
    if not isinstance(pool, SyncPool):
        raise UsageError(f"this needs a SyncPool, not {type(pool).__name__}")
    return pool._pool


def thread_of(pool: SyncPool) -> LoopThread:
    """The thread on which the pool is open. Asking for it opens the pool."""
    return pool._opened()


def shared_settings(pool: SyncPool) -> EnvSettings:
    """For a pool on another thread, which is to use the servers that this one has started."""
    settings = context_of(pool._pool).settings
    if pool._thread is None or settings.own_copies:
        return settings
    endpoints = pool._thread.run(endpoints_to_share, pool._pool)
    return replace(settings, targets=parse_targets(endpoints))


def _drawn(items: Any) -> Any:
    """Run a generator on the caller's thread: it may be calling a model."""
    return list(items) if isinstance(items, Iterator) else items
