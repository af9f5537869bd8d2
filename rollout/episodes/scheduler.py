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
        on_error: Callable[[BaseException], None],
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
        """`more` observe this job alone."""

        async def play() -> None:
            try:
                episode = await self._runner.play(job)
                for observe in (*self._observers, *more):
                    observe(job, episode)
            except BaseException as error:  # whatever it is, no episode may vanish unsaid
                if task not in self.playing:
                    raise
                cancelled = isinstance(error, asyncio.CancelledError)
                self._on_error(RuntimeError("an episode was cancelled") if cancelled else error)
            if self.playing.pop(task, None):
                self._on_free()

        task = self._tasks.spawn(play())
        self.playing[task] = job, monotonic()
        return task

    def forget(self, task: asyncio.Task[None]) -> None:
        """Call this before cancelling one, which is otherwise an error."""
        self.playing.pop(task, None)

    async def aclose(self) -> None:
        self.playing.clear()
        await self._tasks.aclose()
