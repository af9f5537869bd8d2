"""Groups of episodes, as they finish."""

from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from os import PathLike
from typing import Any, Self

from ..episodes.backend import Cluster
from ..episodes.doubts import Doubt
from ..episodes.episode import Episode, Policy
from ..episodes.group import Group
from ..episodes.rules import MAX_FAILURE_RATE, RESTARTS
from ..episodes.runner import Player
from ..episodes.scoring import SCORE_TIMEOUT, Score
from ..pool.pool import Pool
from .mix import Mix
from .source import GroupOptions, Order, Source
from .sources import Sources


@asynccontextmanager
async def collect(
    pool: Pool | Mix,
    policy: Policy,
    tasks: Iterable[Mapping[str, Any]] | None = None,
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
    score_timeout: float = SCORE_TIMEOUT,
    forfeit_reward: float | None = None,
    meta: Iterable[str] = (),
    same_start: bool = False,
    ray: Cluster | None = None,
    out: str | PathLike[str] | None = None,
    keep: float = 1.0,
    on_episode: Callable[[Episode], object] | None = None,
) -> AsyncIterator[AsyncIterator[Group]]:
    """Play each task, as many episodes at once as the pool has sessions. Use `async with`.

    Args:
        pool: An open pool, or a `Mix` of several with their tasks.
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
        score_timeout: Seconds for one call of a score's function, which then gives no score.
        forfeit_reward: Added to the score of a forfeit on which the policy has put no price.
        meta: The keys of a task that go to `episode.meta`, and not to the reset.
        same_start: Make a group's episodes forks of one reset, as `Session.fork` does.
        ray: A `RayCluster`, whose actors then share out the pool's size.
        out: A run directory to add the groups to, dropped ones too.
        keep: The share of the groups that are stored there, drawn at random.
        on_episode: A plain function, called with each episode once it is scored.

    Yields:
        An async iterator of each `Group`, as it finishes. It has the `doubts` so far, and
        `metrics()`, as a feeder does.

    Raises:
        UsageError: An argument is bad.
        TooManyFailures: From the iterator, past `max_failure_rate`. It also raises what would fail
            every episode alike, such as `AuthFailed`, and what `tasks` raises.
    """
    options = GroupOptions.among(locals())
    sources = Sources(pool, tasks, options, needs_steps=group_size != 1)
    groups = _Groups(sources)
    async with sources.opened([Player(policy, e.rules) for e in sources.all], groups.fill):
        try:
            groups.fill()
            yield groups
        finally:
            groups.end()


class _Groups:
    """Not a generator, so that a reader's timeout does not end it."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._starting: dict[Source, Order] = {}
        self._finished: deque[Order] = deque()
        self._unread: Counter[Source] = Counter()
        self._ended = False

    @property
    def doubts(self) -> list[Doubt]:
        """About the episodes so far."""
        return self._sources.doubts

    def metrics(self) -> dict[str, float]:
        """About the groups since the last call."""
        return self._sources.metrics(())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Group:
        sources = self._sources
        while not self._ended:
            while self._finished:
                if group := self._read():
                    return group
            self.fill()
            if sources.error or not any(each.in_play for each in sources.all):
                self.end()
                if error := sources.error or sources.last_error:
                    raise error
            else:
                await sources.wait([sources.blocked_by] if sources.blocked_by else [])
        raise StopAsyncIteration

    def end(self) -> None:
        self._ended = True
        self._sources.changed.set()  # for any other reader

    def fill(self) -> None:
        for order in list(self._starting.values()):
            self._start(order)
        while not self._ended and (drawn := self._sources.draw(self._is_free)):
            self._start(drawn)

    def _read(self) -> Group | None:
        order = self._finished[0]
        if order.group is not None:
            self._sources.hand_over(order)
        self._unread[self._finished.popleft().source] -= len(order.episodes)
        self.fill()
        return order.group

    def _has_room(self, source: Source) -> bool:
        # Unread episodes keep their places, so a slow reader holds the others back.
        busy = source.scheduler.playing + self._unread[source]
        return busy < source.pool.size and not (self._ended or self._sources.error)

    def _is_free(self, source: Source) -> bool:
        return source not in self._starting and self._has_room(source)

    def _start(self, order: Order) -> None:
        """As many of its episodes as there is room for."""
        self._starting[source := order.source] = order
        while order in source.in_play and len(order.playing) < len(order.jobs):
            if not self._has_room(source):
                return
            self._sources.start(order, self._keep)
        del self._starting[source]

    def _keep(self, order: Order) -> None:
        self._finished.append(order)
        self._unread[order.source] += len(order.episodes)
