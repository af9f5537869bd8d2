"""Plays jobs side by side. The caller decides which job starts next, and when."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic

from rollout_transports.concurrency import TaskOwner

from .episode import Episode, Job, Observer
from .runner import Runner
from .scoring import Scoring

_MAX_BEING_SCORED = 512  # so that a slow judge cannot fill the memory


@dataclass(eq=False)
class Scheduler:
    """Plays each job, scores it, and calls the `observers` in order.

    An error in any of that goes to `on_error`, and the remaining observers are not called.
    `on_change` is called whenever `playing` or `unfinished` has shrunk.
    """

    runner: Runner
    scoring: Scoring
    observers: Sequence[Observer]
    on_error: Callable[[BaseException], None]
    on_change: Callable[[], None]

    def __post_init__(self) -> None:
        self.unfinished: dict[asyncio.Task[None], tuple[Job, float]] = {}
        """Each job that is being played or scored and when it began, oldest first."""
        self._being_scored = 0
        self._room_to_score = asyncio.Semaphore(_MAX_BEING_SCORED)
        self._tasks = TaskOwner()

    @property
    def playing(self) -> int:
        """The number of jobs that hold a session or are waiting for one."""
        return max(len(self.unfinished) - self._being_scored, 0)

    def start(self, job: Job, *more: Observer) -> asyncio.Task[None]:
        """Start the job in a task. `more` are observers of this job alone."""

        async def play() -> None:
            try:
                episode = await self.runner.play(job)
                score = self._score_slowly if self.scoring.is_slow else self.scoring.apply
                await score(episode)
                for observe in (*self.observers, *more):
                    observe(job, episode)
            except BaseException as error:  # no episode may vanish without an error
                if task not in self.unfinished:
                    raise
                cancelled = isinstance(error, asyncio.CancelledError)
                self.on_error(RuntimeError("an episode was cancelled") if cancelled else error)
            if self.unfinished.pop(task, None):
                self.on_change()

        task = self._tasks.spawn(play())
        self.unfinished[task] = job, monotonic()
        return task

    def forget(self, task: asyncio.Task[None]) -> None:
        """Stop tracking a job. Call this before cancelling its task, or that counts as an error."""
        self.unfinished.pop(task, None)

    async def aclose(self) -> None:
        self.unfinished.clear()
        await self._tasks.aclose()

    async def _score_slowly(self, episode: Episode) -> None:
        async with self._room_to_score:
            self._being_scored += 1
            try:
                self.on_change()
                await self.scoring.apply(episode)
            finally:
                self._being_scored -= 1
