"""The feeder without `await`."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, Self

from rollout_transports.errors import UsageError

from ..episodes.backend import Cluster
from ..episodes.doubts import Doubt
from ..episodes.episode import Policy
from ..episodes.group import Group
from ..options import FeederOptions, GroupOptions, PlayOptions, TaskOptions, accepts
from ..pool.pool import Pool
from ..pool.sync import SyncPool
from ..tasks.task_set import TaskSource
from .feeder import Feeder
from .mix import Mix, on_other_pools


class SyncFeeder:
    """A `Feeder`, with the same options, that plays on a `SyncPool`'s thread while you train."""

    @accepts(FeederOptions, GroupOptions, TaskOptions, PlayOptions)
    def __init__(
        self,
        pool: SyncPool | Mix,
        policy: Policy,
        tasks: TaskSource | None = None,
        *,
        ray: Cluster | None = None,
        **options: Any,
    ) -> None:
        self._copies: list[Pool] = []
        if isinstance(pool, Mix):
            pools = {name: each.pool for name, each in pool.members.items()}
            self._pool: SyncPool = next(iter(pools.values()))
            here = {each: self._on_our_thread(each) for each in dict.fromkeys(pools.values())}
            inner: Pool | Mix = on_other_pools(pool, {k: here[each] for k, each in pools.items()})
        else:
            self._pool, inner = pool, _inner(pool)
        self._feeder = Feeder(inner, policy, tasks, ray=ray, **options)

    @property
    def version(self) -> int:
        """See `Feeder.version`."""
        return self._feeder.version

    @property
    def put_back(self) -> int:
        """See `Feeder.put_back`."""
        return self._feeder.put_back

    @property
    def doubts(self) -> list[Doubt]:
        """See `Feeder.doubts`."""
        return self._pool.thread().call(lambda: self._feeder.doubts)

    def __enter__(self) -> Self:
        self._stack = self._pool.thread().enter(self._opened())  # so closing the pool stops it
        return self

    def __exit__(self, *exc_info: object) -> None:
        with suppress(UsageError):  # a closed pool has stopped it already
            self._pool.thread().run(self._stack.aclose)

    def take(self, count: int, *, timeout: float | None = None) -> list[Group]:
        """See `Feeder.take`."""
        return self._pool.thread().run(partial(self._feeder.take, count, timeout=timeout))

    def metrics(self) -> dict[str, float]:
        """See `Feeder.metrics`."""
        return self._pool.thread().call(self._feeder.metrics)

    def state_dict(self) -> dict[str, Any]:
        """See `Feeder.state_dict`."""
        return self._pool.thread().call(self._feeder.state_dict)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """See `Feeder.load_state_dict`."""
        self._feeder.load_state_dict(state)  # nothing plays yet, so the loop need not be held up

    def pause(self, *, abort: Callable[[], object] | None = None) -> None:
        """See `Feeder.pause`."""
        self._pool.thread().run(partial(self._feeder.pause, abort=abort))

    def resume(self, *, version: int | None = None) -> None:
        """See `Feeder.resume`."""
        self._pool.thread().call(partial(self._feeder.resume, version=version))

    @contextmanager
    def updating(self, *, abort: Callable[[], object] | None = None) -> Iterator[None]:
        """See `Feeder.updating`."""
        updated = False
        try:
            self.pause(abort=abort)
            yield
            updated = True
        finally:
            self.resume(version=self.version + updated)

    def _on_our_thread(self, pool: SyncPool) -> Pool:
        """Return the pool to play on. A `SyncPool` on another thread is reached through a copy."""
        inner = _inner(pool)
        if pool is self._pool:
            return inner
        self._copies.append(copy := Pool.from_settings(pool.shared_settings()))
        copy.context.counters = inner.context.counters
        return copy

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[AsyncExitStack]:
        async with AsyncExitStack() as stack:
            for each in self._copies:
                await stack.enter_async_context(each)
            await stack.enter_async_context(self._feeder)
            yield stack


def _inner(pool: SyncPool) -> Pool:
    if not isinstance(pool, SyncPool):
        raise UsageError(f"this needs a SyncPool, not {type(pool).__name__}")
    return pool.inner
