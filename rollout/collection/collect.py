"""`collect`, which plays tasks and yields each group of episodes as it finishes."""

from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self

from ..episodes.backend import Cluster
from ..episodes.doubts import Doubt
from ..episodes.episode import Policy
from ..episodes.group import Group
from ..episodes.runner import Player
from ..options import GroupOptions, PlayOptions, TaskOptions, accepts
from ..pool.pool import Pool
from ..tasks.task_set import TaskSource
from .mix import Mix
from .mixer import Mixer
from .source import Pending, Source


@asynccontextmanager
@accepts(GroupOptions, TaskOptions, PlayOptions)
async def collect(
    pool: Pool | Mix,
    policy: Policy,
    tasks: TaskSource | None = None,
    *,
    ray: Cluster | None = None,
    **options: Any,
) -> AsyncIterator[AsyncIterator[Group]]:
    """Play each task, as many episodes at once as the pool has sessions. Use `async with`.

    Args:
        pool: An open pool, or a `Mix` of several with their tasks.
        policy: A function of the episode, plain or async, that returns an action or a `Decision`.
        tasks: The arguments of each reset, which are read only as sessions come free. Or a file, a
            table or a dataset's name, as for `run`.
        ray: A `RayCluster`, whose actors then share out the pool's size.
        **options: The options of groups, of the tasks and of play, such as `group_size`, `out`,
            `episodes`, `max_steps` and `score`. The reference lists them all.

    Yields:
        An async iterator of each `Group`, as it finishes. It has the `doubts` so far, and
        `metrics()`, as a feeder does.

    Raises:
        UsageError: An argument is bad.
        TooManyFailures: From the iterator, past `max_failure_rate`. It also raises what would fail
            every episode alike, such as `AuthFailed`, and what `tasks` raises.
    """
    mixer = Mixer(pool, tasks, ray, options, needs_steps=options.get("group_size", 1) != 1)
    groups = _Groups(mixer)
    async with mixer.opened(policy, [Player(policy, e.rules) for e in mixer.sources], groups.fill):
        try:
            groups.fill()
            yield groups
        finally:
            groups.end()


class _Groups:
    """The iterator that `collect` yields. A generator would be ended by a reader's timeout."""

    def __init__(self, mixer: Mixer) -> None:
        self._mixer = mixer
        self._starting: dict[Source, Pending] = {}
        self._finished: deque[Pending] = deque()
        self._unread: Counter[Source] = Counter()
        self._ended = False

    @property
    def doubts(self) -> list[Doubt]:
        """The reasons so far to distrust the rewards."""
        return self._mixer.doubts

    def metrics(self) -> dict[str, float]:
        """Return a flat dict for a logger, about the groups since the last call."""
        return self._mixer.metrics(())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Group:
        mixer = self._mixer
        while not self._ended:
            while self._finished:
                if group := self._read():
                    return group
            self.fill()
            if mixer.error or not any(each.in_play for each in mixer.sources):
                self.end()
                if error := mixer.error or mixer.last_error:
                    raise error
            else:
                await mixer.wait([mixer.blocked_by] if mixer.blocked_by else [])
        raise StopAsyncIteration

    def end(self) -> None:
        """Start nothing more, and end the iteration."""
        self._ended = True
        self._mixer.changed.set()  # for any other reader

    def fill(self) -> None:
        """Start episodes while there are free sessions, those of half-started groups first."""
        for pending in list(self._starting.values()):
            self._start(pending)
        while not self._ended and (drawn := self._mixer.draw(self._is_free)):
            self._start(drawn)

    def _read(self) -> Group | None:
        pending = self._finished[0]
        if pending.group is not None:
            self._mixer.count_and_record(pending)
        self._unread[self._finished.popleft().source] -= len(pending.episodes)
        self.fill()
        return pending.group

    def _has_room(self, source: Source) -> bool:
        # Unread episodes keep their places, so a slow reader holds the others back.
        busy = source.scheduler.playing + self._unread[source]
        return busy < source.pool.size and not (self._ended or self._mixer.error)

    def _is_free(self, source: Source) -> bool:
        return source not in self._starting and self._has_room(source)

    def _start(self, pending: Pending) -> None:
        """Start as many of a group's episodes as there is room for."""
        self._starting[source := pending.source] = pending
        while pending in source.in_play and len(pending.playing) < len(pending.jobs):
            if not self._has_room(source):
                return
            self._mixer.start(pending, self._keep)
        del self._starting[source]

    def _keep(self, pending: Pending) -> None:
        self._finished.append(pending)
        self._unread[pending.source] += len(pending.episodes)
