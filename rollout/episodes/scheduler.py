"""Plays jobs side by side. The caller decides which job starts next, and when."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

from rollout_transports.concurrency import TaskOwner

from .episode import Episode, Job, Observer, add_up_cost
from .rules import FINISHED
from .runner import Runner
from .scoring import Scoring
from .spending import Admission, Charges
from .timing import parts_of

MAX_BEING_SCORED = 512  # so that a slow judge cannot fill the memory


@dataclass(eq=False)
class Scheduler:
    """Plays each job, scores it, and calls the `observers` in order.

    An error in any of that goes to `on_error`, and the remaining observers are not called.
    `on_change` is called whenever `playing` or `unfinished` has shrunk. A job starts only when
    `admission` has the money for it.
    """

    runner: Runner
    scoring: Scoring
    observers: Sequence[Observer]
    on_error: Callable[[BaseException], None]
    on_change: Callable[[], None]
    admission: Admission

    def __post_init__(self) -> None:
        self.unfinished: dict[asyncio.Task[None], tuple[Job, float]] = {}
        """Each job that is being played or scored and when it began, oldest first."""
        self._being_scored = 0
        self._room_to_score = asyncio.Semaphore(MAX_BEING_SCORED)
        self._tasks = TaskOwner()

    @property
    def playing(self) -> int:
        """The number of jobs that hold a session or are waiting for one."""
        return max(len(self.unfinished) - self._being_scored, 0)

    def start(
        self, job: Job, *more: Observer, then: Callable[[Episode], Awaitable[None]] | None = None
    ) -> asyncio.Task[None]:
        """Start the job in a task. `more` are observers of this job alone, and `then` is last."""

        async def play() -> None:
            try:
                episode = await self._play_and_score(job)
                for observe in (*self.observers, *more):
                    observe(job, episode)
                if then:
                    await then(episode)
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

    @contextmanager
    def not_playing(self) -> Iterator[None]:
        """Let another job have the current one's place, while this one waits for a score."""
        self._being_scored += 1
        try:
            self.on_change()
            yield
        finally:
            self._being_scored -= 1

    async def aclose(self) -> None:
        self.unfinished.clear()
        await self._tasks.aclose()

    async def _play_and_score(self, job: Job) -> Episode:
        queued = monotonic()
        with await self.admission.admit() as charges:
            admitted = monotonic()
            episode = await self.runner.play(job)
            clock = episode.clock
            # The rest was spent on the way to and from a worker.
            clock.add("session", monotonic() - admitted - sum(clock.seconds.values()))
            clock.add("admission", admitted - queued)
            self._check_cost(episode, charges)
            await (self._score_slowly if self.scoring.is_slow else self.scoring.apply)(episode)
            if episode.outcome in FINISHED:
                self.admission.note_ended(charges.dollars)
        episode.timing, episode.costs.charges = parts_of(clock.seconds), None
        return episode

    def _check_cost(self, episode: Episode, charges: Charges) -> None:
        """Make the cost of an episode that has been played agree with what its job was charged."""
        costs = episode.costs
        known = sum(each.cost or 0 for each in costs.judges.values()) + (costs.model or 0)
        if known and not charges.dollars:  # a worker sent its requests
            charges.charge(known)
        elif charges.dollars > known + 1e-9:  # a reply was lost, or a model was given a copy of it
            costs.model = None
        if charges.dollars or self.admission.has_price:
            add_up_cost(episode, if_unused=0.0)

    async def _score_slowly(self, episode: Episode) -> None:
        episode.clock.switch("room")
        async with self._room_to_score:
            episode.clock.switch(None)
            with self.not_playing():
                await self.scoring.apply(episode)
