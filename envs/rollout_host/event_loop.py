"""A session's event loop. It is made only for an env that needs one."""

import asyncio
import contextvars
import selectors
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

from .shim import renew_wakeup_pipe, wakeup_pipe

T = TypeVar("T")
PARKED = "parked"
"""The name of a task that does nothing until the session ends."""


class LazyLoop:
    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self._held: list[asyncio.Task[None]] = []
        self._closing = asyncio.Event()
        self._has_run = False

    @property
    def may_have_work(self) -> bool:
        """Between requests. A sync env's has none, unless its app's start-up began a task."""
        tasks = asyncio.all_tasks(self.loop) if self.loop and not self._has_run else ()
        return self._has_run or any(each.get_name() != PARKED for each in tasks)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        self._has_run = True
        return self.run_briefly(work)

    def run_briefly(self, work: Coroutine[Any, Any, T]) -> T:
        """For work after which the loop need not run between requests, unless it left a task."""
        if self.loop is None:
            # A clone would share an epoll with its parent, and poll keeps nothing in the kernel.
            self.loop = asyncio.SelectorEventLoop(selectors.PollSelector())
            asyncio.set_event_loop(self.loop)
            self._context = contextvars.copy_context()
            self._renew_threads()
        return self.loop.run_until_complete(self.loop.create_task(work, context=self._context))

    def hold(self, manager: AbstractAsyncContextManager[T]) -> T:
        """Enter it until `close`, in a task of its own, since it must be left from the same."""

        async def enter() -> T:
            entered: asyncio.Future[T] = asyncio.Future()

            async def stay() -> None:
                async with manager as value:
                    entered.set_result(value)
                    await self._closing.wait()

            task = asyncio.create_task(stay(), name=PARKED)
            either: list[asyncio.Future[Any]] = [entered, task]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not entered.done():
                task.result()
            self._held.append(task)
            return entered.result()

        return self.run_briefly(enter())

    def wait(self, descriptors: Sequence[int], timeout: float) -> None:
        """Run the env's background tasks until there is something to read."""
        loop = self.loop
        assert loop is not None
        timer = loop.call_later(timeout, loop.stop)
        for each in descriptors:
            loop.add_reader(each, loop.stop)
        loop.run_forever()
        timer.cancel()
        for each in descriptors:
            loop.remove_reader(each)

    def descriptors(self) -> list[int]:
        return wakeup_pipe(self.loop) if self.loop else []

    def before_clone(self) -> None:
        """A clone would wait for ever on the idle threads that it believes it has."""
        if self.loop is not None:
            self._threads.shutdown(wait=False)
            self._renew_threads()

    def in_clone(self) -> None:
        if self.loop is not None:
            renew_wakeup_pipe(self.loop)

    def close(self) -> None:
        if self._held:
            self._closing.set()
            self.run(asyncio.wait(self._held))

    def _renew_threads(self) -> None:
        assert self.loop is not None
        self._threads = ThreadPoolExecutor()
        self.loop.set_default_executor(self._threads)
