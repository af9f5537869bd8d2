"""Ownership of background tasks for objects that are opened and closed by separate calls.

A task group would tie both calls to one task and wrap the user's exception in a group.
"""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

import anyio

T = TypeVar("T")


class TaskOwner:
    """Tasks that do not outlive `aclose`."""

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
    """Finish `cleanup` even if the caller is cancelled, by anyio or by asyncio, then pass it on."""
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


async def side_by_side(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The results in order. The first error stops the other jobs and is raised as it is."""
    tasks = TaskOwner()
    running = [tasks.spawn(job) for job in jobs]
    results = asyncio.gather(*running)
    try:
        return await results
    finally:
        await tasks.aclose()
