"""An episode that its caller advances one step at a time, as some trainers require."""

import asyncio
from collections.abc import Coroutine
from typing import Any, Generic, TypeVar

from rollout_transports.concurrency import TaskOwner

from .episode import Episode

Question = TypeVar("Question")


class StepwiseEpisode(Generic[Question]):
    """Runs an episode in a task, which stops at each `question` until the caller answers it.

    `start` and `answer` return at the next question, or when there is a `result`. Once the
    episode's task has raised an error, every later call raises it too.
    """

    question: Question

    def __init__(self) -> None:
        self.result: Episode | None = None
        self._tasks = TaskOwner()
        self._answers: asyncio.Queue[Any] = asyncio.Queue()
        self._idle = asyncio.Event()

    async def ask(self, question: Question) -> Any:
        """Wait for the answer, from within the episode. If that is an exception, raise it."""
        self.question = question
        self._idle.set()
        if isinstance(answer := await self._answers.get(), BaseException):
            raise answer
        return answer

    async def start(self, play: Coroutine[Any, Any, Episode]) -> None:
        self._playing = self._tasks.spawn(play)
        self._playing.add_done_callback(lambda _: self._idle.set())
        await self._wait_until_idle()

    async def answer(self, answer: Any) -> None:
        if not self._playing.done():
            self._idle.clear()
            self._answers.put_nowait(answer)
        await self._wait_until_idle()

    async def aclose(self) -> None:
        await self._tasks.aclose()

    async def _wait_until_idle(self) -> None:
        await self._idle.wait()
        if self._playing.done():
            self.result = self._playing.result()
