"""One env that groups are drawn from, and one such group."""

import asyncio
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from os import PathLike
from time import monotonic
from typing import Any, Self

from ..episodes.backend import Cluster
from ..episodes.episode import Episode, Job
from ..episodes.group import Group, UniformFilter
from ..episodes.scheduler import Scheduler
from .mix import Member
from .task_stream import Drawn, TaskStream
from .training_env import PlayOptions, TrainingEnv

_RETRY_AFTER = 60.0


@dataclass(frozen=True, kw_only=True)
class GroupOptions(PlayOptions):
    """All that `collect` and `Feeder` both take."""

    group_size: int
    drop_uniform: bool
    ray: Cluster | None
    out: str | PathLike[str] | None
    keep: float

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        return cls(**{e.name: arguments[e.name] for e in fields(cls) if e.name in arguments})


class Source(TrainingEnv):
    scheduler: Scheduler
    credit: float = 0.0
    """How many groups it is owed. The one that is owed most is drawn next."""
    missed: float = 0.0
    """How many of its turns have gone to other envs."""
    why_missed: str = ""
    ran_out: bool = False
    behind: bool = False
    """Whether it plays one group at a time, which nobody waits for, until it hands one in."""
    error: BaseException | None = None
    """What stopped it, until it hands in a group again."""
    retry_at: float = 0.0
    waited: float = 0.0
    """Seconds that the other envs have been kept waiting for it."""
    retried_last: bool = False

    def __init__(self, name: str, member: Member, options: GroupOptions, needs_steps: bool) -> None:
        own, size = replace(options, **member.options), options.group_size
        super().__init__(member.pool, own, name, grouped=size > 1, needs_steps=needs_steps)
        self.tasks, self.uniform = TaskStream(member.tasks, size), UniformFilter(own.drop_uniform)
        self.in_play: set[Order] = set()
        self.seconds = deque([0.0], maxlen=16)
        """How long its latest groups took."""

    @property
    def can_start(self) -> bool:
        return not (self.behind and self.in_play) and monotonic() >= self.retry_at

    @property
    def can_retry(self) -> bool:
        """While it is behind, every other try is a new task, since the old may be what is slow."""
        return self.can_start and not (self.behind and self.retried_last and not self.ran_out)

    def fall_behind(self) -> None:
        self.why_missed = f"it gave no group in {self.waited:.3g} s. " + (
            "drop_uniform dropped those that it played, so its tasks may be too easy or too hard"
            if self.uniform.in_a_row
            else "To hold the weights, give its pool more sessions, or the Mix max_wait=None"
        )
        self.behind, self.waited = True, 0
        for order in self.in_play:
            order.overdue += 1

    def stop(self, error: BaseException) -> None:
        self.why_missed = f"it stopped ({error}). It is tried again each minute"
        self.error, self.behind, self.retry_at = error, True, monotonic() + _RETRY_AFTER


@dataclass(eq=False, slots=True)
class Order:
    """One task, from when it is drawn until its group is handed over."""

    source: Source
    drawn: Drawn
    put_back: bool = False
    overdue: int = 0
    """How often it was given up on. Each doubles the wait, so that a slow task ends at last."""
    version: int | None = None
    jobs: list[Job] = field(default_factory=list)
    playing: list[asyncio.Task[None]] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)
    group: Group | None = None
