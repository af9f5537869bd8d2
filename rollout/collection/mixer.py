"""Chooses the env of each next group by weight, and deals with each group that ends."""

import asyncio
import math
import warnings
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

import anyio

from rollout_transports.errors import RolloutError, UsageError

from ..agents.harness.harness import Harness
from ..agents.players import Players
from ..episodes.backend import Backend, Cluster, backend_for
from ..episodes.doubts import Doubt
from ..episodes.episode import Episode
from ..episodes.fork_choice import NO_HARNESS
from ..episodes.group import Group
from ..episodes.group_scoring import NO_PLAYERS
from ..episodes.rules import is_left_out
from ..episodes.runner import Player
from ..episodes.scheduler import Scheduler
from ..episodes.spending import Admission, Spending
from ..options import GroupOptions, PlayOptions, TaskOptions, split_keywords
from ..pool.pool import Pool
from ..tasks.task_set import TaskSource
from .mix import Member, Mix
from .record import Record
from .source import Pending, Source
from .training_env import Meter

MIX = "mix"


class Mixer:
    """Draws groups from the envs of a mix, or from one pool. Its owner says when a group starts.

    `changed` is set whenever there may be something new to take or to start.
    """

    def __init__(
        self,
        pool: Pool | Mix,
        tasks: TaskSource | None,
        ray: Cluster | None,
        options: Mapping[str, Any],
        *,
        needs_steps: bool,
    ) -> None:
        groups, chosen, play = split_keywords(options, GroupOptions, TaskOptions, PlayOptions)
        self.record, self._ray, self._size = Record(groups.out, groups.keep), ray, groups.group_size
        self.mix = pool if isinstance(pool, Mix) else None
        if self.mix and (given := ["tasks"] if tasks is not None else list(chosen.given())):
            raise UsageError(f"a Mix has the tasks of each env; leave out the {given[0]} argument")
        members = self.mix.members if self.mix else {"": Member(pool, chosen.replace(tasks=tasks))}
        self.sources = [Source(k, each, play, groups, needs_steps) for k, each in members.items()]
        self.first_weights = dict(self.weights)
        self.requeued: deque[Pending] = deque()
        """Groups that were cut short. They start again before any new one."""
        self.changed = asyncio.Event()
        self.error: BaseException | None = None
        """The error that has ended all play."""
        self.blocked_by: Source | None = None
        """The env that the latest draw found no room in."""
        self.cancel: Callable[[asyncio.Task[None]], object] = asyncio.Task.cancel
        self.spending = Spending()
        self._tasks_error: Exception | None = None

    @property
    def weights(self) -> Mapping[str, float]:
        """Each env's current weight, by name."""
        return self.mix.weights if self.mix else {"": 1.0}

    @property
    def doubts(self) -> list[Doubt]:
        """Each env's doubts, and one for each env that has fallen short of its weight."""
        missing = [each for each in self.sources if each.missed_turns >= 1]
        mixed = [Doubt(kind=MIX, message=_describe_missed(each)) for each in missing]
        return [*(doubt for each in self.sources for doubt in each.doubts), *mixed]

    @property
    def last_error(self) -> BaseException | None:
        """Why some tasks were not played, once there is nothing left to start."""
        stopped = (each.error for each in self.sources if self.weights[each.name])
        return self._tasks_error or next(filter(None, stopped), None)

    @asynccontextmanager
    async def opened(
        self, policy: object, players: Iterable[Player], on_change: Callable[[], None]
    ) -> AsyncIterator[None]:
        """Open the record, and each env with its player of the `policy`.

        `on_change` is as for a `Scheduler`.
        """
        if isinstance(policy, Harness) and any(each.rules.tree for each in self.sources):
            raise UsageError(NO_HARNESS)
        if isinstance(policy, Players) and any(each.scores_groups for each in self.sources):
            raise UsageError(NO_PLAYERS)
        async with AsyncExitStack() as stack:
            stack.enter_context(closing(self.record)).open()
            self.record.keep_total(self.spending)
            admissions = [Admission(self.spending, [policy, *it.scorers]) for it in self.sources]
            backend: Backend = await stack.enter_async_context(backend_for(self._ray))
            for source, player, admission in zip(self.sources, players, admissions, strict=True):
                stays = player.is_stateful or self.spending.must_see(player.policy)
                running = backend.runners(source.pool, [replace(player, is_stateful=stays)])
                [runner] = await stack.enter_async_context(running)
                await source.list_tasks()
                await stack.enter_async_context(source.scoring_opened())
                on_error = partial(self._stop_source, source)
                source.scheduler = Scheduler(
                    runner, source.scoring, [], on_error, on_change, admission
                )
                await stack.enter_async_context(aclosing(source.scheduler))
            stack.callback(self.fail, UsageError("the collection is closed; make a new one"))
            yield

    def fail(self, error: BaseException) -> None:
        """End all play. Only the first error is kept."""
        self.error = self.error or error
        self.changed.set()

    def draw(
        self, has_room: Callable[[Source], bool] = lambda _: True, *, retries: bool = True
    ) -> Pending | None:
        """Return the next group to play, or `None` if none may start now.

        A requeued group comes first. Without `retries`, it holds up all the others.
        """
        weights, self.blocked_by = self.weights, None
        if self.error is not None:
            return None
        for pending in self.requeued:
            if pending.source.can_retry and weights[pending.source.name]:
                if not (retries and self._has_room(pending.source, has_room)):
                    return None
                self.requeued.remove(pending)
                pending.source.retried_last = True
                return self._begin_group(pending)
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
                self._spend_credit(source, shares, 1)
                self._count_missed_turns(shares)
                return self._begin_group(Pending(source, drawn))
            source.ran_out = True
            return self.draw(has_room, retries=retries)
        return None

    def start(self, pending: Pending, on_end: Callable[[Pending], None]) -> None:
        """Start a group's next episode. `on_end` is called once the whole group has ended."""
        job = pending.jobs[len(pending.playing)]
        pending.playing.append(
            pending.source.scheduler.start(job, then=partial(self._add_episode, pending, on_end))
        )

    def requeue(self, pending: Pending, *, put_back: bool) -> None:
        """Cancel a group's episodes, and queue its task again."""
        pending.source.in_play.discard(pending)
        for member in pending.playing:
            pending.source.scheduler.forget(member)
            self.cancel(member)
        if group := pending.jobs[0].start_group:
            pending.source.pool.starts.end(group)
        self.requeued.append(
            Pending(pending.source, pending.drawn, put_back, pending.times_overdue)
        )

    def count_and_record(self, pending: Pending, name: str = "groups/taken") -> None:
        """Count and store a group that has ended."""
        self.record.add(pending.source.cell, pending.jobs[0], pending.episodes, pending.version)
        pending.source.meter.counts[name] += 1
        for episode in pending.episodes:
            pending.source.meter.add(episode)

    async def wait(self, awaited: Collection[Source]) -> None:
        """Wait for a change, or until one of the `awaited` has held up the others too long."""
        self.changed.clear()
        others = [each for each in self._shares() if each not in awaited and not each.lagging]
        left: dict[Source, float] = {}
        for each in self.sources:
            if self.mix and others and each in awaited and not each.lagging:
                # A model that is slow for all of them is no env's fault.
                usual = max(self.mix.max_wait, *(2 * max(one.recent_seconds) for one in others))
                overdue = max((pending.times_overdue for pending in each.in_play), default=0)
                left[each] = usual * 2**overdue - each.waited
            else:
                each.waited = 0
        began = monotonic()
        retries = [each.retry_at - began for each in self.sources if each.retry_at > began]
        try:
            with anyio.move_on_after(min([*left.values(), *retries], default=math.inf)):
                await self.changed.wait()
        finally:
            for each, seconds in left.items():
                each.waited += (passed := monotonic() - began)
                if passed >= seconds and not self.changed.is_set():
                    each.start_lagging()

    def metrics(self, counts: Iterable[str]) -> dict[str, float]:
        """Return the figures since the last call. The names in `counts` are there even if 0."""
        zeros = dict.fromkeys(["episodes/count", "groups/taken", "groups/dropped", *counts], 0.0)
        if self.mix is None:
            return zeros | self.sources[0].metrics()
        figures, weights = zeros | Meter(e.meter for e in self.sources).read(), self.weights
        figures[f"doubts/{MIX}"] = float(any(each.missed_turns >= 1 for each in self.sources))
        for source in self.sources:
            own = zeros | source.metrics()
            own["mix/weight"] = weights[source.name] / sum(weights.values())
            own["mix/behind"] = float(source.lagging)
            if figures["groups/taken"]:
                own["mix/share"] = own["groups/taken"] / figures["groups/taken"]
            figures |= {f"{source.name}/{name}": value for name, value in own.items()}
        return figures

    def _has_room(self, source: Source, has_room: Callable[[Source], bool]) -> bool:
        self.blocked_by = None if has_room(source) else source
        return self.blocked_by is None

    def _shares(self) -> dict[Source, float]:
        """Return each env that a new task may be drawn from, with its share of the draws."""
        weights = self.weights
        ready = [s for s in self.sources if weights[s.name] and s.can_start and not s.ran_out]
        return {each: weights[each.name] / sum(weights[s.name] for s in ready) for each in ready}

    def _spend_credit(self, source: Source, shares: Mapping[Source, float], groups: int) -> None:
        source.credit -= groups
        for each, share in shares.items():
            each.credit += groups * share

    def _count_missed_turns(self, shares: Mapping[Source, float]) -> None:
        weights = self.weights
        for each in self.sources:
            if each not in shares and weights[each.name]:
                before = each.missed_turns
                each.missed_turns += weights[each.name] / sum(weights.values())
                if each.ran_out and not each.lagging:
                    each.why_missed = "its tasks have run out. To go on, cycle them"
                if any(before < 10**power <= each.missed_turns for power in range(9)):
                    self._warn(_describe_missed(each))

    def _begin_group(self, pending: Pending) -> Pending:
        drawn, source, size = pending.drawn, pending.source, self._size
        pending.jobs = list(source.rules.jobs(drawn.shared, drawn.index, range(size)))
        source.in_play.add(pending)
        return pending

    async def _add_episode(
        self, pending: Pending, on_end: Callable[[Pending], None], episode: Episode
    ) -> None:
        source, final = pending.source, [episode]
        pending.episodes.append(episode)
        if is_whole := len(pending.episodes) == len(pending.jobs):
            pending.episodes.sort(key=lambda each: each.sample)
        if source.scores_groups:
            if not is_whole:
                return
            await source.score_group(final := pending.episodes)
            if pending not in source.in_play:  # it was put back, and the scorer did not stop
                return
        try:
            for each in final:
                source.observe(pending.jobs[each.sample], each)
            if is_whole:
                self._end_group(pending)
                on_end(pending)
                self.changed.set()
        except Exception as error:  # the user's own function, or the record: not this env's fault
            self.fail(error)
        for each in final:
            source.budget.spend(each)

    def _end_group(self, pending: Pending) -> None:
        source = pending.source
        source.in_play.discard(pending)
        source.recent_seconds.append(max(each.seconds for each in pending.episodes))
        source.settle(pending.episodes)
        if len(pending.episodes) > 1:
            source.give_credit(pending.episodes)
        if source.uniform.drops(group := Group(pending.drawn.task, pending.episodes)):
            self.count_and_record(pending, "groups/dropped")
            if shares := self._shares():  # the weights are of the groups that are trained on
                self._spend_credit(source, shares, -1)
            return
        pending.group, source.waited = group, 0
        if source.error is None or not all(map(is_left_out, pending.episodes)):
            source.lagging, source.error = False, None

    def _stop_source(self, source: Source, error: BaseException) -> None:
        weights = self.weights
        others = [s for s in self.sources if s is not source and weights[s.name] and not s.error]
        if not (others and isinstance(error, RolloutError)):
            self.fail(error)
            return
        if source.error is None:
            self._warn(f"{source.name} has stopped, and the others go on: {error}")
        source.stop(error)
        for pending in sorted(source.in_play, key=lambda each: each.drawn.index):
            self.requeue(pending, put_back=False)
        self.changed.set()

    def _warn(self, message: str) -> None:
        try:
            warnings.warn(f"{MIX}: {message}", stacklevel=1)
        except Warning as error:  # the user has made warnings errors
            self.fail(error)


def _describe_missed(source: Source) -> str:
    return (
        f"{source.name} has lost {source.missed_turns:,.0f} of its turns to the other envs, "
        f"because {source.why_missed}"
    )
