"""Groups of episodes, as they finish."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any, Self

from rollout_transports.errors import UsageError

from ..pool.pool import Pool
from ..settings import require_counts
from .episode import Episode, Policy
from .group import Group
from .player import Job, Player
from .stream import MAX_FAILURE_RATE, stream


@asynccontextmanager
async def collect(
    pool: Pool,
    policy: Policy,
    tasks: Iterable[Mapping[str, Any]],
    *,
    group_size: int = 1,
    max_steps: int | None = None,
    restarts: int = 5,
    penalty: float | None = None,
    max_failure_rate: float = MAX_FAILURE_RATE,
) -> AsyncIterator[AsyncIterator[Group]]:
    """Play `group_size` episodes of each task, as many at once as the pool has sessions.

    A lost episode starts again up to `restarts` times. `penalty` is the reward of an episode whose
    step timed out or raised in the env. If over `max_failure_rate` of the last 50 episodes fail,
    the iterator raises `TooManyFailures`.
    """
    require_counts(group_size=group_size)
    if isinstance(tasks, Mapping) or not isinstance(tasks, Iterable):
        raise UsageError("tasks is an iterable of reset arguments, such as [{'seed': 1}]")
    player = Player(pool, policy, max_steps=max_steps, restarts=restarts, penalty=penalty)
    jobs = (
        Job(task, index, sample) for index, task in enumerate(tasks) for sample in range(group_size)
    )
    async with stream(player, jobs, max_failure_rate=max_failure_rate) as episodes:
        yield _Groups(episodes, group_size)


class _Groups:
    """Not a generator, so that a reader's timeout does not end it."""

    def __init__(self, episodes: AsyncIterator[Episode], size: int) -> None:
        self._episodes = episodes
        self._size = size
        self._partial: defaultdict[int, list[Episode]] = defaultdict(list)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Group:
        while True:
            episode = await anext(self._episodes)
            members = self._partial[episode.task_index]
            members.append(episode)
            if len(members) == self._size:
                del self._partial[episode.task_index]
                return Group(episode.task, sorted(members, key=lambda each: each.sample))
