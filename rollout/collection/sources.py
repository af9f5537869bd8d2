"""Which env the next group comes from, and what becomes of each group that ends."""

import asyncio
import math
import warnings
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from functools import partial
from time import monotonic
from typing import cast

import anyio

from rollout_transports.errors import RolloutError, UsageError

from ..episodes.backend import Backend, backend_for
from ..episodes.doubts import Doubt
from ..episodes.episode import Episode, Job
from ..episodes.group import Group, check_grouping
from ..episodes.rules import is_left_out
from ..episodes.runner import Player
from ..episodes.scheduler import Scheduler
from ..pool.pool import Pool
from .meter import Meter
from .mix import Member, Mix, Tasks
from .record import Record
from .source import GroupOptions, Order, Source

MIX = "mix"


class Sources:
    """The envs of a mix, or one pool as a mix of one. Its user says when a group starts.

    `changed` is set whenever there may be something new to take or to start.
    """

    def __init__(
        self, pool: Pool | Mix, tasks: Tasks | None, options: GroupOptions, *, needs_steps: bool
    ) -> None:
        self.record, self._options = Record(options.out, options.keep), options
        self.mix = pool if isinstance(pool, Mix) else None
        if self.mix and tasks is not None:
            raise UsageError("a Mix has the tasks of each env; leave out the tasks argument")
        check_grouping(() if self.mix else tasks, options.group_size, options.drop_uniform)
        members = self.mix.members if self.mix else {"": Member(pool, cast(Tasks, tasks))}
        self.all = [Source(name, each, options, needs_steps) for name, each in members.items()]
        self.first_weights = dict(self.weights)
        self.again: deque[Order] = deque()
        """Tasks that were cut, and come before any new one."""
        self.changed = asyncio.Event()
        self.error: BaseException | None = None
        """What ends it all at once."""
        self.blocked_by: Source | None = None
        """The env that the latest draw found no room in."""
        self.cancel: Callable[[asyncio.Task[None]], object] = asyncio.Task.cancel
        self._tasks_error: Exception | None = None

    @property
    def weights(self) -> Mapping[str, float]:
        return self.mix.weights if self.mix else {"": 1.0}

    @property
    def doubts(self) -> list[Doubt]:
        missing = [each for each in self.all if each.missed >= 1]
        mixed = [Doubt(kind=MIX, message=_missed(each)) for each in missing]
        return [*(doubt for each in self.all for doubt in each.doubts), *mixed]

    @property
    def last_error(self) -> BaseException | None:
        """Why some tasks were not played, once there is nothing left to start."""
        stopped = (each.error for each in self.all if self.weights[each.name])
        return self._tasks_error or next(filter(None, stopped), None)

    @asynccontextmanager
    async def opened(
        self, players: Iterable[Player], on_change: Callable[[], None] = lambda: None
    ) -> AsyncIterator[None]:
        """`players` has one for each env. `on_change` is as for a `Scheduler`."""
        async with AsyncExitStack() as stack:
            stack.enter_context(closing(self.record)).open()
            backend: Backend = await stack.enter_async_context(backend_for(self._options.ray))
            for source, player in zip(self.all, players, strict=True):
                [runner] = await stack.enter_async_context(backend.runners(source.pool, [player]))
                await stack.enter_async_context(source.scoring_opened())
                on_error = partial(self._stop, source)
                source.scheduler = Scheduler(runner, source.scoring, [], on_error, on_change)
                await stack.enter_async_context(aclosing(source.scheduler))
            stack.callback(self.fail, UsageError("it is closed; make a new one"))
            yield

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.changed.set()

    def draw(
        self, has_room: Callable[[Source], bool] = lambda _: True, *, retries: bool = True
    ) -> Order | None:
        """The next task to play, or `None` if none may start now.

        One that was cut comes first, and holds up the rest unless `retries`.
        """
        weights, self.blocked_by = self.weights, None
        if self.error is not None:
            return None
        for order in self.again:
            if order.source.can_retry and weights[order.source.name]:
                if not (retries and self._has_room(order.source, has_room)):
                    return None
                self.again.remove(order)
                order.source.retried_last = True
                return self._begin(order)
        if self._tasks_error is None and (shares := self._shares()):
            source = max(shares, key=lambda each: each.credit + shares[each])
            if not self._has_room(source, has_room):
                return None
            try:
                drawn = source.tasks.draw()
            except Exception as error:  # from the user's iterable; the groups before it come first
                self._tasks_error = error
                return None
            if drawn is not None:
                source.retried_last = False
                self._charge(source, shares, 1)
                self._note_missed(shares)
                return self._begin(Order(source, drawn))
            source.ran_out = True
            return self.draw(has_room, retries=retries)
        return None

    def start(self, order: Order, on_end: Callable[[Order], None]) -> None:
        """Play its next episode. `on_end` is told of the last; a dropped order has no `group`."""
        job = order.jobs[len(order.playing)]
        order.playing.append(order.source.scheduler.start(job, partial(self._add, order, on_end)))

    def cut(self, order: Order, *, put_back: bool) -> None:
        """Give up its episodes, and queue its task again."""
        order.source.in_play.discard(order)
        for member in order.playing:
            order.source.scheduler.forget(member)
            self.cancel(member)
        for job in order.jobs[len(order.playing) :]:
            if job.twins:
                order.source.pool.starts.forgo(job.twins)
        self.again.append(Order(order.source, order.drawn, put_back, order.overdue))

    def hand_over(self, order: Order, name: str = "groups/taken") -> None:
        """Count and store a group that has ended."""
        self.record.add(order.source.cell, order.jobs[0], order.episodes, order.version)
        order.source.meter.counts[name] += 1
        for episode in order.episodes:
            order.source.meter.add(episode)

    async def wait(self, awaited: Collection[Source]) -> None:
        """For a change, or until one of the `awaited` has kept the other envs waiting too long."""
        self.changed.clear()
        others = [each for each in self._shares() if each not in awaited and not each.behind]
        left: dict[Source, float] = {}
        for each in self.all:
            if self.mix and others and each in awaited and not each.behind:
                # A model that is slow for all of them is no env's fault.
                usual = max(self.mix.max_wait, *(2 * max(one.seconds) for one in others))
                overdue = max((order.overdue for order in each.in_play), default=0)
                left[each] = usual * 2**overdue - each.waited
            else:
                each.waited = 0
        began = monotonic()
        retries = [each.retry_at - began for each in self.all if each.retry_at > began]
        try:
            with anyio.move_on_after(min([*left.values(), *retries], default=math.inf)):
                await self.changed.wait()
        finally:
            for each, seconds in left.items():
                each.waited += (passed := monotonic() - began)
                if passed >= seconds and not self.changed.is_set():
                    each.fall_behind()

    def metrics(self, counts: Iterable[str]) -> dict[str, float]:
        """`counts` are the names that are 0 if nothing was counted."""
        zeros = dict.fromkeys(["episodes/count", "groups/taken", "groups/dropped", *counts], 0.0)
        if self.mix is None:
            return zeros | self.all[0].metrics()
        figures, weights = zeros | Meter(e.meter for e in self.all).read(), self.weights
        figures[f"doubts/{MIX}"] = float(any(each.missed >= 1 for each in self.all))
        for source in self.all:
            own = zeros | source.metrics()
            own["mix/weight"] = weights[source.name] / sum(weights.values())
            own["mix/behind"] = float(source.behind)
            if figures["groups/taken"]:
                own["mix/share"] = own["groups/taken"] / figures["groups/taken"]
            figures |= {f"{source.name}/{name}": value for name, value in own.items()}
        return figures

    def _has_room(self, source: Source, has_room: Callable[[Source], bool]) -> bool:
        self.blocked_by = None if has_room(source) else source
        return self.blocked_by is None

    def _shares(self) -> dict[Source, float]:
        """Of the envs that a new task may be drawn from."""
        weights = self.weights
        ready = [s for s in self.all if weights[s.name] and s.can_start and not s.ran_out]
        return {each: weights[each.name] / sum(weights[s.name] for s in ready) for each in ready}

    def _charge(self, source: Source, shares: Mapping[Source, float], groups: int) -> None:
        source.credit -= groups
        for each, share in shares.items():
            each.credit += groups * share

    def _note_missed(self, shares: Mapping[Source, float]) -> None:
        weights = self.weights
        for each in self.all:
            if each not in shares and weights[each.name]:
                before = each.missed
                each.missed += weights[each.name] / sum(weights.values())
                if each.ran_out and not each.behind:
                    each.why_missed = "its tasks have run out. To go on, cycle them"
                if any(before < 10**power <= each.missed for power in range(9)):
                    self._warn(_missed(each))

    def _begin(self, order: Order) -> Order:
        drawn, source, size = order.drawn, order.source, self._options.group_size
        order.jobs = list(source.rules.jobs(drawn.shared, drawn.index, range(size)))
        source.in_play.add(order)
        return order

    def _add(
        self, order: Order, on_end: Callable[[Order], None], job: Job, episode: Episode
    ) -> None:
        source = order.source
        try:
            source.observe(job, episode)
            order.episodes.append(episode)
            if len(order.episodes) == len(order.jobs):
                self._end(order)
                on_end(order)
                self.changed.set()
        except Exception as error:  # the user's own function, or the record: not this env's fault
            self.fail(error)
        source.budget.spend(episode)

    def _end(self, order: Order) -> None:
        source = order.source
        source.in_play.discard(order)
        order.episodes.sort(key=lambda each: each.sample)
        source.seconds.append(max(each.seconds for each in order.episodes))
        source.settle(order.episodes)
        if source.uniform.drops(group := Group(order.drawn.task, order.episodes)):
            self.hand_over(order, "groups/dropped")
            if shares := self._shares():  # the weights are of the groups that are trained on
                self._charge(source, shares, -1)
            return
        order.group, source.waited = group, 0
        if source.error is None or not all(map(is_left_out, order.episodes)):
            source.behind, source.error = False, None

    def _stop(self, source: Source, error: BaseException) -> None:
        weights = self.weights
        others = [s for s in self.all if s is not source and weights[s.name] and not s.error]
        if not (others and isinstance(error, RolloutError)):
            self.fail(error)
            return
        if source.error is None:
            self._warn(f"{source.name} has stopped, and the others go on: {error}")
        source.stop(error)
        for order in sorted(source.in_play, key=lambda each: each.drawn.index):
            self.cut(order, put_back=False)
        self.changed.set()

    def _warn(self, message: str) -> None:
        try:
            warnings.warn(f"{MIX}: {message}", stacklevel=1)
        except Warning as error:  # they are errors here, and this may be an episode's task
            self.fail(error)


def _missed(source: Source) -> str:
    return (
        f"{source.name} has lost {source.missed:,.0f} of its turns to the other envs, because "
        f"{source.why_missed}"
    )
