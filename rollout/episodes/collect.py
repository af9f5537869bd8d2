"""Groups of episodes, as they finish."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any, Self

from ..pool.pool import Pool, context_of
from .backend import Cluster, backend_for
from .episode import Episode, Job, Policy
from .group import Assembler, Group, UniformFilter, check_grouping, drawn_tasks
from .runner import Player, Runner
from .scheduler import Scheduler
from .scoring import MAX_FAILURE_RATE, RESTARTS, FailureBudget, Rules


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
        ray: A `RayCluster`, whose actors then share out the pool's size.

    Yields:
        An async iterator of each `Group`, as it finishes.

    Raises:
        UsageError: An argument is bad.
        TooManyFailures: From the iterator, past `max_failure_rate`. It also raises what would fail
            every episode alike, such as `AuthFailed`, and what `tasks` raises.
    """
    check_grouping(tasks, group_size, drop_uniform)
    context_of(pool)
    rules = Rules(
        max_steps=max_steps, restarts=restarts, penalty=penalty, policy_timeout=policy_timeout
    )
    player, budget = Player(policy, rules), FailureBudget(max_failure_rate)
    async with backend_for(ray) as backend, backend.runners(pool, [player]) as [runner]:
        groups = _Groups(runner, pool, tasks, group_size, budget, UniformFilter(drop_uniform))
        async with aclosing(groups):
            groups.fill()
            yield groups


class _Groups:
    """Not a generator, so that a reader's timeout does not end it."""

    def __init__(
        self,
        runner: Runner,
        pool: Pool,
        tasks: Iterable[Mapping[str, Any]],
        group_size: int,
        budget: FailureBudget,
        uniform: UniformFilter,
    ) -> None:
        self._room = pool.size  # an unread episode keeps its place, so a slow reader holds it back
        self._given: dict[int, dict[str, Any]] = {}
        self._jobs: Iterator[Job] | None = self._jobs_of(tasks, group_size)
        self._last: BaseException = StopAsyncIteration()
        self._ended = False
        self._finished: asyncio.Queue[Episode | BaseException] = asyncio.Queue()
        self._assembler = Assembler(group_size, pool.adapter.volatile)
        self._uniform = uniform
        observers = [lambda job, episode: self._finished.put_nowait(episode), budget.observe]
        self._scheduler = Scheduler(runner, observers, self._finished.put_nowait, self._end_if_idle)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Group:
        while True:
            episode = StopAsyncIteration() if self._ended else await self._finished.get()
            if isinstance(episode, BaseException):
                self._ended, self._jobs = True, None
                self._finished.put_nowait(StopAsyncIteration())  # for any other reader
                raise episode
            self._room += 1
            self.fill()
            if members := self._assembler.add(episode):
                group = Group(self._given.pop(episode.task_index), members)
                if not self._uniform.drops(group):
                    return group

    def fill(self) -> None:
        while self._room and self._jobs:
            try:
                self._scheduler.start(next(self._jobs))
                self._room -= 1
            except Exception as error:  # the user's tasks have ended, or raised
                self._last = self._last if isinstance(error, StopIteration) else error
                self._jobs = None
                self._end_if_idle()

    async def aclose(self) -> None:
        self._jobs = None
        self._finished.put_nowait(StopAsyncIteration())
        await self._scheduler.aclose()

    def _end_if_idle(self) -> None:
        if not (self._jobs or self._scheduler.playing):
            self._finished.put_nowait(self._last)

    def _jobs_of(self, tasks: Iterable[Mapping[str, Any]], group_size: int) -> Iterator[Job]:
        for index, given, shared in drawn_tasks(tasks, group_size):
            self._given[index] = given
            yield from (Job(shared, index, sample) for sample in range(group_size))
