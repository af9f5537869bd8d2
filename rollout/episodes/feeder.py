"""Groups for a trainer that learns while the next ones are being played."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from rollout_transports.errors import UsageError

from ..pool.arguments import require_counts
from ..pool.pool import Pool, context_of
from .doubts import Doubt, Warner
from .episode import Episode, Job, Policy
from .group import Group, UniformFilter, check_grouping, meta_names
from .pausing import PausablePolicy
from .policy import EnvInfo, as_async, opened
from .rules import MAX_FAILURE_RATE, RESTARTS, FailureBudget, Rules
from .runner import PoolRunner
from .scheduler import Scheduler
from .scoring import Score, Scoring
from .task_stream import Drawn, TaskStream


@dataclass(eq=False, slots=True)
class _Order:
    """One task, from when it is drawn until its group is taken."""

    drawn: Drawn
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
    time. `version` is the first version. The other arguments are those of `collect`, and a bad one
    raises `UsageError`. Open it with `async with`.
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
        restarts: int = RESTARTS,
        penalty: float | None = None,
        max_failure_rate: float = MAX_FAILURE_RATE,
        drop_uniform: bool = False,
        policy_timeout: float | None = None,
        score: Score | None = None,
        metrics: Mapping[str, Score] | None = None,
        missing_reward: float | None = None,
        meta: Iterable[str] = (),
        same_start: bool = False,
    ) -> None:
        check_grouping(tasks, group_size, drop_uniform)
        for name, count in {"max_staleness": max_staleness, "oversample": oversample}.items():
            if not isinstance(count, int) or count < 0:
                raise UsageError(f"{name} is {count!r}; use a whole number, 0 or more")
        self.put_back = 0
        """How many groups were cut, or grew too old, and went back in the queue."""
        self._policy = PausablePolicy(policy, version, context_of(pool))
        self._pool = pool
        self._scoring = Scoring(pool.adapter, score, metrics, missing_reward)
        self._scoring.require_fit(pool)
        self._rules = Rules(
            max_steps=max_steps,
            restarts=restarts,
            penalty=penalty,
            meta=meta_names(meta),
            reads=self._scoring.reads,
            same_start=same_start,
        )
        self._budget = FailureBudget(max_failure_rate, training=True)
        self._warner = Warner(pool.adapter.volatile, grouped=group_size > 1)
        self._opening = partial(opened, policy, EnvInfo(pool.adapter, pool.schema, pool))
        self._opened = AsyncExitStack()
        self._policy_timeout = Rules(policy_timeout=policy_timeout).policy_timeout
        self._group_size = group_size
        self._max_staleness = max_staleness
        self._oversample = oversample
        self._uniform = UniformFilter(drop_uniform)
        self._tasks = TaskStream(tasks, group_size)
        self._tasks_error: Exception | None = None
        self._again: deque[_Order] = deque()
        self._orders: list[_Order] = []  # in play or finished, oldest first
        self._batch = 0
        self._taking = False
        self._changed = asyncio.Event()
        self._error: BaseException | None = UsageError("the feeder is not open; enter it first")

    @property
    def version(self) -> int:
        """The number of the weights that the policy plays with now."""
        return self._policy.version

    @property
    def doubts(self) -> list[Doubt]:
        """The reasons so far to distrust its rewards. Each was also one warning."""
        return self._warner.doubts

    async def __aenter__(self) -> Self:
        policy = await self._opened.enter_async_context(self._opening())
        self._policy.policy = as_async(policy, self._policy_timeout)  # a pause is not counted
        self._scheduler = Scheduler(
            self._opened.enter_context(closing(PoolRunner(self._pool, self._policy, self._rules))),
            await self._opened.enter_async_context(self._scoring.opened(self._pool.adapter)),
            [self._warner.observe, self._budget.observe],
            self._fail,
        )
        self._opened.push_async_callback(self._scheduler.aclose)
        self._error = None
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._fail(UsageError("the feeder is closed; make a new one"))
        await self._opened.aclose()

    async def take(self, count: int) -> list[Group]:
        """The next `count` finished groups, or what is left of the tasks. Others go on playing.

        Raises what the iterator of `collect` does, and `UsageError` while paused.
        """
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
        """Go on under `version`, by default the next one. An earlier one is a `UsageError`."""
        if version is not None and version < self.version:
            raise UsageError(f"version is {version}, but {self.version} was reached; count upwards")
        self._policy.version = self.version + 1 if version is None else version
        stale = [order for order in self._orders if self._age(order) > self._max_staleness]
        for order in stale:
            for member in order.playing:
                self._scheduler.forget(member)
                self._policy.cancel(member)
            self._orders.remove(order)
            self._again.append(_Order(order.drawn, put_back=True))
        self.put_back += len(stale)
        self._policy.open()
        self._refill()
        self._changed.set()

    @asynccontextmanager
    async def updating(self) -> AsyncIterator[None]:
        """Pause for a weight update. It resumes under the next version, unless the block raises."""
        updated = False
        try:
            await self.pause()
            yield
            updated = True
        finally:
            self.resume(version=self.version + updated)

    def state_dict(self) -> dict[str, Any]:
        """Where it stands, as plain JSON. The groups that were taken count as trained on."""
        owed = (order.drawn for order in (*self._orders, *self._again))
        return {"version": self.version, "put_back": self.put_back, **self._tasks.state(owed)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, in a feeder that has the same tasks from their start.

        The tasks that were in play, or finished and not taken, come first. Raises `UsageError`
        after the first `take`, or for anything but such a state.
        """
        if self._tasks.drawn or self._batch:
            raise UsageError("the feeder has begun; load its state once, before the first take")
        match state:
            case {"version": int(version), "put_back": int(put_back)}:
                self._again.extend(map(_Order, self._tasks.skip_to(dict(state))))
                self._policy.version, self.put_back = version, put_back
            case _:
                raise UsageError("that is not a feeder's state; give what state_dict returned")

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
            jobs = self._rules.jobs(order.drawn.shared, order.drawn.index, range(self._group_size))
            order.playing = [self._scheduler.start(job, partial(self._add, order)) for job in jobs]
            self._orders.append(order)

    def _draw(self) -> _Order | None:
        try:
            if drawn := self._tasks.draw():
                return _Order(drawn)
        except Exception as error:  # from the user's iterable; the groups before it come first
            self._tasks_error = error
        return None

    def _add(self, order: _Order, job: Job, episode: Episode) -> None:
        order.episodes.append(episode)
        if len(order.episodes) < self._group_size:
            return
        order.group = Group(order.drawn.task, sorted(order.episodes, key=lambda each: each.sample))
        if self._uniform.drops(order.group):
            self._orders.remove(order)
            self._refill()
        self._changed.set()

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._changed.set()
