"""An episode that its caller advances one step at a time, as some trainers require."""

import asyncio
import math
from collections.abc import Coroutine
from typing import Any, Generic, TypeVar

from rollout_transports.concurrency import TaskOwner

from .batch_queue import Batch, BatchQueue, answer
from .episode import Episode

Question = TypeVar("Question")


class StepwiseEpisode(Generic[Question]):
    """Runs an episode in a task, which stops at each `question` until the caller answers it.

    `start` and `answer` return at the next question, or when there is a `result`. Questions that
    are asked at once come one at a time, and the answer to one that was cancelled is dropped. Once
    the episode's task has raised an error, every later call raises it too.
    """

    question: Question

    def __init__(self) -> None:
        self.result: Episode | None = None
        self._tasks, self._queue = TaskOwner(), BatchQueue[Question]()
        self._asked: Batch[Question] = {}

    async def ask(self, question: Question) -> Any:
        """Wait for the answer, from within the episode. If that is an exception, raise it."""
        return await self._queue.ask(question)

    async def start(self, play: Coroutine[Any, Any, Episode]) -> None:
        self._playing = self._tasks.spawn(play)
        self._playing.add_done_callback(self._note_end)
        await self._wait_for_question()

    async def answer(self, value: Any) -> None:
        answer(self._asked, [value] * len(self._asked))
        await self._wait_for_question()

    async def aclose(self) -> None:
        await self._tasks.aclose()

    def _note_end(self, playing: asyncio.Task[Episode]) -> None:
        if not playing.cancelled():
            playing.exception()  # or asyncio logs it, if the caller has just been cancelled
        self._queue.wake()

    async def _wait_for_question(self) -> None:
        self._asked = await self._queue.take(lambda: 0 if self._playing.done() else 1, math.inf)
        if self._asked:
            [self.question] = self._asked.values()
        else:
            self.result = self._playing.result()
