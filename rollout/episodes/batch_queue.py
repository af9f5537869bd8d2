"""A queue of requests that one task answers in batches."""

import asyncio
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import anyio

Question = TypeVar("Question")
Batch = dict[asyncio.Future[Any], Question]


class BatchQueue(Generic[Question]):
    """Many tasks `ask`. One task calls `take` for a batch, and passes its results to `answer`."""

    def __init__(self) -> None:
        self._waiting: Batch[Question] = {}
        self._changed = asyncio.Event()

    async def ask(self, question: Question) -> Any:
        """Queue the question and wait for its answer."""
        reply = asyncio.get_running_loop().create_future()
        self._waiting[reply] = question
        self._changed.set()
        try:
            return await reply
        finally:
            self._waiting.pop(reply, None)

    def wake(self) -> None:
        """Make a waiting `take` call its `full` function again."""
        self._changed.set()

    async def take(
        self, full: Callable[[], int], max_wait: float, *, room: int = 0
    ) -> Batch[Question]:
        """Return the oldest `full()` questions, or fewer once one has waited `max_wait` seconds.

        If more are waiting by then, it returns up to `room` of them.
        """
        with anyio.CancelScope() as timer:
            while len(self._waiting) < full():
                if self._waiting and timer.deadline == math.inf:
                    timer.deadline = anyio.current_time() + max_wait
                self._changed.clear()
                await self._changed.wait()
        oldest = list(itertools.islice(self._waiting, max(full(), room)))
        return {reply: self._waiting.pop(reply) for reply in oldest}


def answer(batch: Batch[Any], answers: Sequence[Any]) -> None:
    """Give each question in the batch its answer. An exception is raised in the task that asked."""
    for reply, value in zip(batch, answers, strict=True):
        if reply.done():
            continue  # the asker was cancelled
        if isinstance(value, BaseException):
            reply.set_exception(value)
        else:
            reply.set_result(value)
