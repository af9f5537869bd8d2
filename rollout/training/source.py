"""One env that groups are drawn from, and one such group."""

import asyncio
import math
from collections import deque
from dataclasses import dataclass, field
from time import monotonic

from ..episodes.episode import Episode, Job
from ..episodes.group import Group, UniformFilter
from ..episodes.scheduler import Scheduler
from .task_stream import Drawn, TaskStream
from .training_env import TrainingEnv

_RETRY_AFTER = 60.0


@dataclass(eq=False)
class Source:
    env: TrainingEnv
    tasks: TaskStream
    uniform: UniformFilter
    scheduler: Scheduler = field(init=False)
    credit: float = 0.0
    """How many groups it is owed. The one that is owed most is drawn next."""
    missed: float = 0.0
    """How many of its turns have gone to other envs."""
    why_missed: str = ""
    in_play: set["Order"] = field(default_factory=set)
    ran_out: bool = False
    behind: bool = False
    """Whether it plays one group at a time, which nobody waits for, until it hands one in."""
    error: BaseException | None = None
    """What stopped it, until it hands in a group again."""
    retry_at: float = 0.0
    awaited_since: float = math.inf
    seconds: deque[float] = field(default_factory=lambda: deque([0.0], maxlen=16))
    """How long its latest groups took."""

    @property
    def name(self) -> str:
        return self.env.name or ""

    @property
    def can_start(self) -> bool:
        return not (self.behind and self.in_play) and monotonic() >= self.retry_at

    def stop(self, error: BaseException) -> None:
        self.error, self.behind, self.retry_at = error, True, monotonic() + _RETRY_AFTER


@dataclass(eq=False, slots=True)
class Order:
    """One task, from when it is drawn until its group is handed over."""

    source: Source
    drawn: Drawn
    put_back: bool = False
    version: int | None = None
    jobs: list[Job] = field(default_factory=list)
    playing: list[asyncio.Task[None]] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)
    group: Group | None = None
