"""The feeder without `await`."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self

from rollout_transports.errors import UsageError

from ..pool.sync import SyncPool, inner_pool, thread_of
from .doubts import Doubt
from .episode import Policy
from .feeder import Feeder
from .group import Group


class SyncFeeder:
    """A `Feeder`, with the same options, that plays on a `SyncPool`'s thread while you train."""

    def __init__(
        self, pool: SyncPool, policy: Policy, tasks: Iterable[Mapping[str, Any]], **options: Any
    ) -> None:
        self._pool = pool
        self._feeder = Feeder(inner_pool(pool), policy, tasks, **options)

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
        return thread_of(self._pool).call(lambda: self._feeder.doubts)

    def __enter__(self) -> Self:
        thread_of(self._pool).enter(self._feeder)  # so that closing the pool stops it first
        return self

    def __exit__(self, *exc_info: object) -> None:
        with suppress(UsageError):  # a closed pool has stopped it already
            thread_of(self._pool).run(self._feeder.__aexit__)

    def take(self, count: int) -> list[Group]:
        """See `Feeder.take`."""
        return thread_of(self._pool).run(self._feeder.take, count)

    def state_dict(self) -> dict[str, Any]:
        """See `Feeder.state_dict`."""
        return thread_of(self._pool).call(self._feeder.state_dict)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """See `Feeder.load_state_dict`."""
        self._feeder.load_state_dict(state)  # nothing plays yet, so the loop need not be held up

    def pause(self) -> None:
        """See `Feeder.pause`."""
        thread_of(self._pool).run(self._feeder.pause)

    def resume(self, *, version: int | None = None) -> None:
        """See `Feeder.resume`."""
        thread_of(self._pool).call(partial(self._feeder.resume, version=version))

    @contextmanager
    def updating(self) -> Iterator[None]:
        """See `Feeder.updating`."""
        updated = False
        try:
            self.pause()
            yield
            updated = True
        finally:
            self.resume(version=self.version + updated)
