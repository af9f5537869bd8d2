"""A policy whose model sees many episodes at once."""

import asyncio
import inspect
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from rollout_transports.concurrency import TaskOwner
from rollout_transports.errors import UsageError

from ..options import require_counts
from .batch_queue import BatchQueue, answer
from .episode import Episode, Policy
from .pausing import Call, current_call
from .policy import as_episode_error, is_async, on_thread, track_work

_Asked = tuple[Episode, Call | None]
_PAUSED = object()


def batched(
    model: Callable[[list[Episode]], Any], *, max_batch: int = 64, max_wait: float = 0.01
) -> Policy:
    """Return a policy that calls `model` with batches of the episodes that need an action.

    Args:
        model: Takes a list of episodes, and returns one item for each: an action, a `Decision`, or
            an exception, such as `EndEpisode`, for that episode alone. A plain function runs on a
            worker thread.
        max_batch: The most episodes in one batch.
        max_wait: The seconds for which the model may idle while a batch fills.

    Raises:
        UsageError: An argument is invalid.
    """
    require_counts(max_batch=max_batch)
    if not callable(model):
        raise UsageError(f"model is a function of a list of episodes, not {type(model).__name__}")
    if not max_wait >= 0:
        raise UsageError(f"max_wait is {max_wait!r}; use seconds, 0 or more")
    return Batched(model, max_batch, max_wait)


@dataclass(eq=False)
class Batched:
    """The policy that `batched` returns. Its worker task ends when idle, so it needs no closing."""

    model: Callable[[list[Episode]], Any]
    max_batch: int
    max_wait: float
    _thread_call: Future[None] = field(default_factory=Future, repr=False)
    _callers: int = field(default=0, repr=False)

    async def __call__(self, episode: Episode) -> Any:
        if not self._callers:
            self._queue, self._worker = BatchQueue[_Asked](), TaskOwner()
            self._worker.spawn(self._serve(self._queue))
        self._callers += 1
        try:
            call = current_call()
            while (choice := await self._queue.ask((episode, call))) is _PAUSED and call:
                await call.wait_out_pause()
            return choice
        finally:
            self._callers -= 1
            if not self._callers:
                await self._worker.aclose()

    async def _serve(self, queue: BatchQueue[_Asked]) -> None:
        if self._thread_call.running():  # cancelled, but its thread is still in the model
            await asyncio.wrap_future(self._thread_call)
        while True:
            batch = await queue.take(lambda: self.max_batch, self.max_wait)
            for reply, (_, call) in list(batch.items()):
                if call and not call.gate.is_open:
                    answer({reply: batch.pop(reply)}, [_PAUSED])
            if not batch:
                continue
            deciding = track_work()  # the model runs on even if every episode times out
            try:
                choices = await self._decide([episode for episode, _ in batch.values()])
            except BaseException as error:
                failure = error if isinstance(error, Exception) else as_episode_error(error)
                choices = [failure] * len(batch)
            finally:
                deciding.cancel()
            answer(batch, choices)

    async def _decide(self, episodes: list[Episode]) -> list[Any]:
        count = len(episodes)
        choices = self.model(episodes) if is_async(self.model) else await self._on_thread(episodes)
        if inspect.isawaitable(choices):
            choices = await choices
        if isinstance(choices, Iterable) and not isinstance(choices, Mapping | str):
            listed = list(choices)
            if len(listed) == count:
                return listed
        raise UsageError(f"the model was given {count} episodes; return a list of one each")

    async def _on_thread(self, episodes: list[Episode]) -> Any:
        call = self._thread_call = track_work()

        def run() -> Any:
            if not call.set_running_or_notify_cancel():
                return None
            try:
                return self.model(episodes)
            finally:
                call.set_result(None)

        try:
            return await on_thread(run)
        finally:
            call.cancel()  # has no effect once the thread has started
