"""One env that groups are drawn from, and a group that is on its way."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic

from ..episodes.episode import Episode, Job
from ..episodes.group import Group, UniformFilter
from ..episodes.scheduler import MAX_BEING_SCORED, Scheduler
from ..episodes.spending import Charges
from ..options import GroupOptions, PlayOptions
from ..tasks.task_set import Split
from .group_size import require_comparable
from .mix import Member
from .task_stream import Drawn, TaskStream, iter_tasks
from .training_env import TrainingEnv

_RETRY_AFTER = 60.0


class Source(TrainingEnv):
    """An env with its tasks, and its standing among the envs of a mix."""

    scheduler: Scheduler
    credit: float = 0.0
    """How many groups short of its share it is. The env that is shortest is drawn next."""
    missed_turns: float = 0.0
    """How many of its turns have gone to other envs."""
    why_missed: str = ""
    ran_out: bool = False
    """Whether it has no more tasks."""
    lagging: bool = False
    """Whether it was too slow. It then plays one group at a time, which nobody waits for."""
    error: BaseException | None = None
    """The error that stopped it, until it finishes a group again."""
    retry_at: float = 0.0
    waited: float = 0.0
    """Seconds that the other envs have been kept waiting for it."""
    retried_last: bool = False
    """Whether its latest group was a second try."""

    def __init__(
        self, name: str, member: Member, play: PlayOptions, groups: GroupOptions, needs_steps: bool
    ) -> None:
        own, self._size = play.replace(**member.options), groups.group_size
        grouped = self._size > 1
        super().__init__(member.pool, own, groups, name, grouped=grouped, needs_steps=needs_steps)
        require_comparable(groups, self._size)
        self._room_to_score = asyncio.Semaphore(max(MAX_BEING_SCORED // self._size, 1))
        self._task_options = member.tasks
        self.tasks = TaskStream(iter_tasks(member.tasks, own.meta), self._size)
        self.uniform = UniformFilter(groups.drop_uniform)
        self.in_play: set[Pending] = set()
        self.recent_seconds = deque([0.0], maxlen=16)
        """How long its latest groups took."""

    async def list_tasks(self) -> None:
        """If the tasks are a split, ask the server for them. The pool must be open."""
        if (given := self._task_options).split is not None and not self.tasks.drawn:
            from ..runs.splits import list_split  # late, since it loads aiohttp

            split, settings = Split(given.split, given.episodes), self.pool.context.settings
            endpoint = self.pool.lender.servers[0].connector.endpoint
            tasks = await list_split(split, endpoint, settings, self.name or settings.label)
            self.tasks = TaskStream(iter_tasks(given.replace(split=None, tasks=tasks)), self._size)

    @property
    def scorers(self) -> list[object]:
        """The functions and judges that score its episodes and its groups."""
        of_groups = [self.group_scoring.function] if self.group_scoring else []
        return [*self.scoring.functions, *of_groups]

    async def score_group(self, group: Sequence[Episode]) -> None:
        """Do so in the task of its last episode, while others play, and within the job's money."""
        async with self._room_to_score:
            with self.scheduler.not_playing(), Charges(self.scheduler.admission):
                await super().score_group(group)

    @property
    def can_start(self) -> bool:
        """Whether a new group may start now."""
        return not (self.lagging and self.in_play) and monotonic() >= self.retry_at

    @property
    def can_retry(self) -> bool:
        """Whether a group may start again. A lagging env tries a new task every other time."""
        return self.can_start and not (self.lagging and self.retried_last and not self.ran_out)

    def start_lagging(self) -> None:
        """Let the other envs stop waiting for this one."""
        self.why_missed = f"it gave no group in {self.waited:.3g} s. " + (
            "drop_uniform dropped those that it played, so its tasks may be too easy or too hard"
            if self.uniform.in_a_row
            else "To hold the weights, give its pool more sessions, or the Mix max_wait=None"
        )
        self.lagging, self.waited = True, 0
        for pending in self.in_play:
            pending.times_overdue += 1

    def stop(self, error: BaseException) -> None:
        """Leave the env alone for a minute, after an error that would fail all its episodes."""
        self.why_missed = f"it stopped ({error}). It is tried again each minute"
        self.error, self.lagging, self.retry_at = error, True, monotonic() + _RETRY_AFTER


@dataclass(eq=False, slots=True)
class Pending:
    """One group, from when its task is drawn until it is taken. `group` is set once it is done."""

    source: Source
    drawn: Drawn
    put_back: bool = False
    """Whether it is a second try at a group that grew too old."""
    times_overdue: int = 0
    """How often the others stopped waiting for it. Each doubles the wait, so that it can end."""
    version: int | None = None
    began: float = 0.0
    may_be_late: bool = False
    """Whether it may be taken when it is older than `max_staleness`."""
    jobs: list[Job] = field(default_factory=list)
    playing: list[asyncio.Task[None]] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)
    group: Group | None = None
