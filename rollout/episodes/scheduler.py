"""Plays jobs side by side. Which job comes next, and when, is its caller's to say."""

import asyncio
from collections.abc import Callable, Sequence
from time import monotonic

from rollout_transports.concurrency import TaskOwner

from .episode import Job, Observer
from .runner import Runner


class Scheduler:
    """Tells the `observers` of each episode, in order, and then calls `on_free`.

    An error from the runner or an observer goes to `on_error`, and later observers hear nothing.
    """

    def __init__(
        self,
        runner: Runner,
        observers: Sequence[Observer],
        on_error: Callable[[Exception], None],
        on_free: Callable[[], None] = lambda: None,
    ) -> None:
        self.playing: dict[asyncio.Task[None], tuple[Job, float]] = {}
        """Each job in play and when it began, oldest first."""
        self._runner = runner
        self._observers = observers
        self._on_error = on_error
        self._on_free = on_free
        self._tasks = TaskOwner()

    def start(self, job: Job, *more: Observer) -> asyncio.Task[None]:
        """`more` observe this job alone. Cancelling the task drops the episode unobserved."""

        async def play() -> None:
            try:
                episode = await self._runner.play(job)
                for observe in (*self._observers, *more):
                    observe(job, episode)
            except Exception as error:
                self._on_error(error)
            del self.playing[task]
            self._on_free()

        task = self._tasks.spawn(play())
        task.add_done_callback(self._forget)
        self.playing[task] = job, monotonic()
        return task

    async def aclose(self) -> None:
        self._on_free = lambda: None  # so that nothing more is started
        await self._tasks.aclose()

    def _forget(self, task: asyncio.Task[None]) -> None:
        self.playing.pop(task, None)  # it was cancelled, perhaps before it ever ran
