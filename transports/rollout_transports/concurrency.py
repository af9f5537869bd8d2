"""Owns the background tasks of objects that are opened and closed by separate calls.

A task group would tie both calls to one task and wrap the user's exception in a group.
"""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

import anyio

T = TypeVar("T")


class TaskOwner:
    """A set of background tasks, which `aclose` cancels and waits for."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.Task(work)  # not create_task, which an eager factory would start in here
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def join(self) -> None:
        while self._running:
            await asyncio.wait(self._running)

    async def aclose(self) -> None:
        for task in self._running:
            task.cancel()
        await uninterrupted(self.join())


async def uninterrupted(cleanup: Coroutine[Any, Any, T]) -> T:
    """Run `cleanup` to its end even if the caller is cancelled, and then raise the cancellation."""
    task = asyncio.create_task(cleanup)
    cancelled: asyncio.CancelledError | None = None
    with anyio.CancelScope(shield=True):
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancelled = error
    result = task.result()
    if cancelled:
        raise cancelled
    return result


async def run_concurrently(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Return the results of `jobs` in order. The first error cancels the rest, and is raised."""
    tasks = TaskOwner()
    running = [tasks.spawn(job) for job in jobs]
    results = asyncio.gather(*running)
    try:
        return await results
    finally:
        await tasks.aclose()
