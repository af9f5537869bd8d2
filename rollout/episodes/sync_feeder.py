"""The feeder without `await`."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self

from rollout_transports.errors import UsageError

from ..pool.sync import SyncPool
from .episode import Policy
from .feeder import Feeder
from .group import Group


class SyncFeeder:
    """A `Feeder`, with the same options, that plays on a `SyncPool`'s thread while you train."""

    def __init__(
        self, pool: SyncPool, policy: Policy, tasks: Iterable[Mapping[str, Any]], **options: Any
    ) -> None:
        if not isinstance(pool, SyncPool):
            raise UsageError(f"this needs a SyncPool, not {type(pool).__name__}")
        self._pool = pool
        self._feeder = Feeder(pool._pool, policy, tasks, **options)

    @property
    def version(self) -> int:
        return self._feeder.version

    @property
    def put_back(self) -> int:
        return self._feeder.put_back

    def __enter__(self) -> Self:
        self._pool._opened().enter(self._feeder)  # so that closing the pool stops it first
        return self

    def __exit__(self, *exc_info: object) -> None:
        with suppress(UsageError):  # a closed pool has stopped it already
            self._pool._opened().run(self._feeder.__aexit__)

    def take(self, count: int) -> list[Group]:
        return self._pool._opened().run(self._feeder.take, count)

    def pause(self) -> None:
        self._pool._opened().run(self._feeder.pause)

    def resume(self, *, version: int | None = None) -> None:
        self._pool._opened().call(partial(self._feeder.resume, version=version))

    @contextmanager
    def updating(self) -> Iterator[None]:
        try:
            self.pause()
            yield
        finally:
            self.resume()
