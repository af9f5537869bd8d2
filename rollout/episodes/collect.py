"""Groups of episodes, as they finish."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, nullcontext
from typing import Any, Self

from rollout_transports.errors import UsageError

from ..pool.pool import Pool
from ..pool.settings import require_counts
from .cluster import PlayerCluster, require_cluster
from .episode import Episode, Policy
from .group import Assembler, Group, UniformFilter, shared_task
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
    drop_uniform: bool = False,
    ray: PlayerCluster | None = None,
) -> AsyncIterator[AsyncIterator[Group]]:
    """Play `group_size` episodes of each task, as many at once as the pool has sessions.

    Members share a seed, which is drawn if the task has none. A lost episode starts again up to
    `restarts` times. `penalty` is the reward of an episode whose step timed out or raised in the
    env. If over `max_failure_rate` of the last 50 episodes fail, the iterator raises
    `TooManyFailures`. `drop_uniform` leaves out groups whose rewards are all equal. With `ray`,
    the episodes are played by Ray actors that share out the pool's size.
    """
    check_grouping(tasks, group_size, drop_uniform)
    require_cluster(ray)
    options: dict[str, Any] = {"max_steps": max_steps, "restarts": restarts, "penalty": penalty}
    local = Player(pool, policy, **options)  # bad arguments need not wait for Ray
    playing = ray._player(pool, policy, **options) if ray else nullcontext(local)
    given: dict[int, Mapping[str, Any]] = {}

    def jobs() -> Iterator[Job]:
        for index, task in enumerate(tasks):
            # A copy, since a generator may fill in the same dict again.
            given[index] = task = dict(task) if isinstance(task, Mapping) else task
            shared = shared_task(task, group_size)
            yield from (Job(shared, index, sample) for sample in range(group_size))

    async with (
        playing as player,
        stream(player, jobs(), max_failure_rate=max_failure_rate) as episodes,
    ):
        assembler = Assembler(group_size, pool.adapter.volatile)
        yield _Groups(episodes, given, assembler, UniformFilter(drop_uniform))


def check_grouping(tasks: object, group_size: int, drop_uniform: bool) -> None:
    require_counts(group_size=group_size)
    if isinstance(tasks, Mapping) or not isinstance(tasks, Iterable):
        raise UsageError("tasks is an iterable of reset arguments, such as [{'seed': 1}]")
    if drop_uniform and group_size == 1:
        raise UsageError("drop_uniform would drop every group of one; raise group_size")


class _Groups:
    """Not a generator, so that a reader's timeout does not end it."""

    def __init__(
        self,
        episodes: AsyncIterator[Episode],
        tasks: dict[int, Mapping[str, Any]],
        assembler: Assembler,
        uniform: UniformFilter,
    ) -> None:
        self._episodes = episodes
        self._tasks = tasks
        self._assembler = assembler
        self._uniform = uniform

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Group:
        while True:
            episode = await anext(self._episodes)
            if members := self._assembler.add(episode):
                group = Group(dict(self._tasks.pop(episode.task_index)), members)
                if not self._uniform.drops(group):
                    return group
