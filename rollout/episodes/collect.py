"""Groups of episodes, as they finish."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any, Self

from ..pool.pool import Pool, context_of
from .backend import Cluster, backend_for
from .doubts import Doubt, Warner
from .episode import Episode, Job, Observer, Policy
from .group import Assembler, Group, UniformFilter, check_grouping, drawn_tasks, meta_names
from .rules import MAX_FAILURE_RATE, RESTARTS, FailureBudget, Rules
from .runner import Player, Runner
from .scheduler import Scheduler
from .scoring import Score, Scoring


@asynccontextmanager
async def collect(
    pool: Pool,
    policy: Policy,
    tasks: Iterable[Mapping[str, Any]],
    *,
    group_size: int = 1,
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
    ray: Cluster | None = None,
) -> AsyncIterator[AsyncIterator[Group]]:
    """Play each task, as many episodes at once as the pool has sessions. Use `async with`.

    Args:
        pool: An open pool.
        policy: A function of the episode, plain or async, that returns an action or a `Decision`.
        tasks: The arguments of each reset. They are read only as sessions come free.
        group_size: Episodes of each task. They share a seed, which is drawn if the task has none.
        max_steps: An episode that gets this far is truncated.
        restarts: How often a lost episode starts again.
        penalty: The reward of an episode whose step timed out or raised in the env.
        max_failure_rate: The share of the last 50 episodes that may fail.
        drop_uniform: Leave out groups whose rewards are all equal.
        policy_timeout: Seconds for one action, after which the episode is a `policy_error`.
        score: What makes `episode.reward`: `"sum"`, `"last"`, `"mean"` or `"max"` of the steps'
            rewards; `"observation.PATH"`, `"metadata.PATH"`, `"state.PATH"` or `"/grade#PATH"`; a
            function of the episode; or a `Judge`. By default the adapter's, or else the sum.
        metrics: More scores of those kinds, by name, for `episode.metrics`.
        missing_reward: The score of an episode that finished and was paid nothing.
        meta: The keys of a task that go to `episode.meta`, and not to the reset.
        same_start: Make a group's episodes forks of one reset, as `Session.fork` does.
        ray: A `RayCluster`, whose actors then share out the pool's size.

    Yields:
        An async iterator of each `Group`, as it finishes. It has the `doubts` so far.

    Raises:
        UsageError: An argument is bad.
        TooManyFailures: From the iterator, past `max_failure_rate`. It also raises what would fail
            every episode alike, such as `AuthFailed`, and what `tasks` raises.
    """
    check_grouping(tasks, group_size, drop_uniform)
    scoring = Scoring(context_of(pool).settings.adapter, score, metrics, missing_reward)
    scoring.require_fit(pool)
    rules = Rules(
        max_steps=max_steps,
        restarts=restarts,
        penalty=penalty,
        policy_timeout=policy_timeout,
        meta=meta_names(meta),
        reads=scoring.reads,
        same_start=same_start,
    )
    player, budget = Player(policy, rules), FailureBudget(max_failure_rate, training=group_size > 1)
    async with (
        backend_for(ray) as backend,
        backend.runners(pool, [player]) as [runner],
        scoring.opened(pool.adapter) as scoring,
    ):
        groups = _Groups(pool, tasks, group_size, rules, UniformFilter(drop_uniform))
        async with aclosing(groups):
            groups.start(runner, scoring, budget)
            yield groups


class _Groups:
    """Not a generator, so that a reader's timeout does not end it."""

    def __init__(
        self,
        pool: Pool,
        tasks: Iterable[Mapping[str, Any]],
        group_size: int,
        rules: Rules,
        uniform: UniformFilter,
    ) -> None:
        self._size = pool.size
        self._given: dict[int, dict[str, Any]] = {}
        self._jobs: Iterator[Job] | None = self._jobs_of(tasks, group_size, rules)
        self._last: BaseException = StopAsyncIteration()
        self._ended = False
        self._finished: asyncio.Queue[Episode | BaseException] = asyncio.Queue()
        self._assembler = Assembler(group_size)
        self._uniform = uniform
        self._warner = Warner(pool.adapter.volatile, grouped=group_size > 1)

    @property
    def doubts(self) -> list[Doubt]:
        """About the episodes so far."""
        return self._warner.doubts

    def start(self, runner: Runner, scoring: Scoring, budget: FailureBudget) -> None:
        def deliver(job: Job, episode: Episode) -> None:
            self._finished.put_nowait(episode)

        observers: list[Observer] = [deliver, self._warner.observe, budget.observe]
        self._scheduler = Scheduler(
            runner, scoring, observers, self._finished.put_nowait, self._fill
        )
        self._fill()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Group:
        while True:
            episode = StopAsyncIteration() if self._ended else await self._finished.get()
            if isinstance(episode, BaseException):
                self._ended, self._jobs = True, None
                self._finished.put_nowait(StopAsyncIteration())  # for any other reader
                raise episode
            self._fill()
            if members := self._assembler.add(episode):
                group = Group(self._given.pop(episode.task_index), members)
                if not self._uniform.drops(group):
                    return group

    def _fill(self) -> None:
        # An unread episode keeps its place, so a slow reader holds the others back.
        while self._jobs and self._scheduler.playing + self._finished.qsize() < self._size:
            try:
                self._scheduler.start(next(self._jobs))
            except Exception as error:  # the user's tasks have ended, or raised
                self._last = self._last if isinstance(error, StopIteration) else error
                self._jobs = None
        if not (self._jobs or self._scheduler.unfinished):
            self._finished.put_nowait(self._last)

    async def aclose(self) -> None:
        self._jobs = None
        self._finished.put_nowait(StopAsyncIteration())
        await self._scheduler.aclose()

    def _jobs_of(
        self, tasks: Iterable[Mapping[str, Any]], group_size: int, rules: Rules
    ) -> Iterator[Job]:
        for index, given, shared in drawn_tasks(tasks, group_size):
            self._given[index] = given
            yield from rules.jobs(shared, index, range(group_size))
