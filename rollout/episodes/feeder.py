"""Groups for a trainer that learns while the next ones are being played."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from rollout_transports.concurrency import TaskOwner
from rollout_transports.errors import UsageError

from ..pool.pool import Pool
from ..pool.settings import require_counts
from .budget import FailureBudget
from .collect import check_grouping
from .episode import Episode, Policy
from .group import Group, StartCheck, UniformFilter, shared_task
from .pausing import PausablePolicy
from .player import Job, Player
from .stream import MAX_FAILURE_RATE


@dataclass(eq=False, slots=True)
class _Order:
    """One task, from when it is drawn until its group is taken."""

    task: dict[str, Any]
    shared: Mapping[str, Any]
    index: int
    version: int = 0
    put_back: bool = False
    playing: list[asyncio.Task[None]] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)
    group: Group | None = None


class Feeder:
    """Plays ahead of the trainer, but never hands it a group over `max_staleness` versions old.

    A group is as old as the version that it started under. One that is about to be too old is
    waited for, so slow tasks count as much as quick ones. With `oversample`, that many more groups
    are played, and stragglers are instead cut and put back in the queue, to be waited for the next
    time. The other options are those of `collect`.
    """

    def __init__(
        self,
        pool: Pool,
        policy: Policy,
        tasks: Iterable[Mapping[str, Any]],
        *,
        group_size: int = 1,
        max_staleness: int = 1,
        oversample: int = 0,
        version: int = 0,
        max_steps: int | None = None,
        restarts: int = 5,
        penalty: float | None = None,
        max_failure_rate: float = MAX_FAILURE_RATE,
        drop_uniform: bool = False,
    ) -> None:
        check_grouping(tasks, group_size, drop_uniform)
        for name, count in {"max_staleness": max_staleness, "oversample": oversample}.items():
            if not isinstance(count, int) or count < 0:
                raise UsageError(f"{name} is {count!r}; use a whole number, 0 or more")
        if not callable(policy):
            raise UsageError(f"a policy is a function of the episode, not {type(policy).__name__}")
        self.put_back = 0
        """How many groups were cut, or grew too old, and went back in the queue."""
        self._policy = PausablePolicy(policy, version)
        self._player = Player(
            pool, self._policy, max_steps=max_steps, restarts=restarts, penalty=penalty
        )
        self._group_size = group_size
        self._max_staleness = max_staleness
        self._oversample = oversample
        self._budget = FailureBudget(max_failure_rate)
        self._starts = StartCheck(pool.adapter.volatile)
        self._uniform = UniformFilter(drop_uniform)
        self._tasks = enumerate(tasks)
        self._tasks_error: Exception | None = None
        self._again: deque[_Order] = deque()
        self._orders: list[_Order] = []  # in play or finished, oldest first
        self._batch = 0
        self._taking = False
        self._running = TaskOwner()
        self._changed = asyncio.Event()
        self._error: BaseException | None = UsageError("the feeder is not open; enter it first")

    @property
    def version(self) -> int:
        return self._policy.version

    async def __aenter__(self) -> Self:
        self._error = None
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._fail(UsageError("the feeder is closed; make a new one"))
        await self._running.aclose()

    async def take(self, count: int) -> list[Group]:
        """The next `count` finished groups, or what is left of the tasks. Others go on playing."""
        require_counts(count=count)
        if self._taking:
            raise UsageError("another take is waiting; call it from one place at a time")
        if not self._policy.is_open:
            raise UsageError("the feeder is paused, so no group can finish; resume it first")
        self._batch, self._taking = count, True
        try:
            self._refill()
            while (chosen := self._choose(count)) is None:
                self._changed.clear()
                await self._changed.wait()
        finally:
            self._taking = False
        self._orders = [order for order in self._orders if order not in chosen]
        self._refill()
        return list(chosen.values())

    async def pause(self) -> None:
        """Returns when the policy is idle. Episodes keep their sessions, and wait at their turn."""
        await self._policy.close()

    def resume(self, *, version: int | None = None) -> None:
        """Go on under `version`, by default the next one."""
        if version is not None and version < self.version:
            raise UsageError(f"version is {version}, but {self.version} was reached; count upwards")
        self._policy.version = self.version + 1 if version is None else version
        stale = [order for order in self._orders if self._age(order) > self._max_staleness]
        for order in stale:
            for member in order.playing:
                self._policy.cancel(member)
            self._orders.remove(order)
            self._again.append(_Order(order.task, order.shared, order.index, put_back=True))
        self.put_back += len(stale)
        self._policy.open()
        self._refill()
        self._changed.set()

    @asynccontextmanager
    async def updating(self) -> AsyncIterator[None]:
        """Pause for a weight update, and resume under the next version."""
        try:
            await self.pause()
            yield
        finally:
            self.resume()

    def _age(self, order: _Order) -> int:
        return self.version - order.version

    def _choose(self, count: int) -> dict[_Order, Group] | None:
        if self._error is not None:
            raise self._error
        finished = [order for order in self._orders if order.group]
        picks = list(dict.fromkeys([*self._due(count), *finished]))[:count]
        chosen = {order: order.group for order in picks if order.group}
        last = self._policy.is_open and len(chosen) == len(self._orders)
        if last and not chosen and self._tasks_error is not None:
            raise self._tasks_error
        return chosen if len(chosen) == count or last else None

    def _due(self, count: int) -> list[_Order]:
        """What this take must include, since the later ones could not fit it all in time."""
        owed = [order for order in self._orders if order.put_back or not self._oversample]
        due: dict[_Order, None] = {}
        for age in sorted({self._age(order) for order in owed}, reverse=True):
            old = [order for order in owed if self._age(order) >= age]
            excess = len(old) - count * (self._max_staleness - age)
            for order in sorted(old, key=lambda order: order.group is None):
                if len(due) < excess:
                    due[order] = None
        return list(due)

    def _refill(self) -> None:
        """Start no more than the trainer can use before it is too old, plus the oversample."""
        usable = self._batch * (self._max_staleness + self._taking)
        room = usable + (self._oversample if self._taking else 0)
        # A second try is never part of the oversample, or it could be cut again.
        second_tries = usable - sum(order.put_back for order in self._orders)
        while self._error is None and self._policy.is_open and len(self._orders) < room:
            if self._again and second_tries <= 0:
                return
            if (order := self._again.popleft() if self._again else self._draw()) is None:
                return
            second_tries -= order.put_back
            order.version = self.version
            order.playing = [
                self._running.spawn(self._play(order, sample)) for sample in range(self._group_size)
            ]
            self._orders.append(order)

    def _draw(self) -> _Order | None:
        try:
            for index, task in self._tasks:
                if not isinstance(task, Mapping):
                    kind = type(task).__name__
                    raise UsageError(f"task {index} is a {kind}; give a dict such as {{'seed': 1}}")
                return _Order(dict(task), shared_task(dict(task), self._group_size), index)
        except Exception as error:  # from the user's iterable; the groups before it come first
            self._tasks, self._tasks_error = enumerate(()), error
        return None

    async def _play(self, order: _Order, sample: int) -> None:
        try:
            episode = await self._player.play(Job(order.shared, order.index, sample))
            self._budget.spend(episode)
            order.episodes.append(episode)
            if len(order.episodes) == self._group_size:
                self._finish(order)
        except (Exception, asyncio.CancelledError) as error:
            if order.playing[sample].cancelling():
                raise
            self._fail(error)

    def _finish(self, order: _Order) -> None:
        self._starts.compare(order.episodes)
        order.group = Group(order.task, sorted(order.episodes, key=lambda each: each.sample))
        if self._uniform.drops(order.group):
            self._orders.remove(order)
            self._refill()
        self._changed.set()

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._changed.set()
