"""A session's event loop, which is made only for an env that needs one and survives a fork."""

import asyncio
import contextvars
import os
import selectors
import socket
import stat
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, TypeVar

from .disks.open_files import descriptors, opened_since

T = TypeVar("T")
IDLE_TASK = "idle until the session ends"
"""The name to give a task that does not need the loop to run between requests."""


class LazyLoop:
    """Runs coroutines for blocking code. The loop is created when it is first needed."""

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self.wakeup_descriptors: list[int] = []
        """The pair of sockets through which other threads wake the loop."""
        # What the coroutines run in. It is a variable so that each session of a pack has its own.
        self._context = contextvars.ContextVar[contextvars.Context | None]("tasks", default=None)
        self._contexts: dict[asyncio.Event, asyncio.Task[None]] = {}
        self._has_run = False

    @property
    def may_have_work(self) -> bool:
        """Whether the loop must run between requests, for async code or an app's start-up task."""
        tasks = asyncio.all_tasks(self.loop) if self.loop and not self._has_run else ()
        return self._has_run or any(each.get_name() != IDLE_TASK for each in tasks)

    def get_loop(self) -> asyncio.AbstractEventLoop:
        """Return the loop, and create it if this is the first call."""
        if self.loop is not None:
            return self.loop
        before = descriptors()
        # A fork would share an epoll with its parent, while poll keeps nothing in the kernel.
        loop = self.loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        opened = [n for n, found in opened_since(before).items() if stat.S_ISSOCK(found.st_mode)]
        # If a thread has opened a socket meanwhile, all count as the env's, and prevent a clone.
        self.wakeup_descriptors = opened if len(opened) == 2 else []
        self._new_executor(loop)
        return loop

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine to its end. The loop then also runs between requests."""
        self._has_run = True
        return self.run_briefly(work)

    def run_briefly(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine to its end. The loop runs between requests only if that left a task."""
        loop = self.get_loop()
        if (context := self._context.get()) is None:  # only now, to have what a sync reset has set
            self._context.set(context := contextvars.copy_context())
            asyncio.set_event_loop(loop)
        return loop.run_until_complete(loop.create_task(work, context=context))

    def new_context(self) -> contextvars.Context:
        """Return a context for one more env, whose context variables no other env then sees."""
        made, for_tasks = contextvars.copy_context(), self._context.get()
        made.run(self._context.set, None if for_tasks is None else for_tasks.copy())
        return made

    def enter_context(self, manager: AbstractAsyncContextManager[Any]) -> Callable[[], None]:
        """Enter a context manager, in one task that both enters and leaves it.

        It is left when the returned function is called, or else by `close`.
        """
        leaving = asyncio.Event()

        async def enter() -> asyncio.Task[None]:
            entered: asyncio.Future[None] = asyncio.Future()

            async def stay() -> None:
                async with manager:
                    entered.set_result(None)
                    await leaving.wait()

            task = asyncio.create_task(stay(), name=IDLE_TASK)
            await asyncio.wait([entered, task], return_when=asyncio.FIRST_COMPLETED)
            if not entered.done():
                task.result()
            return task

        self._contexts[leaving] = self.run_briefly(enter())
        return partial(self._leave, leaving)

    def run_until_readable(self, sources: Sequence[int], timeout: float) -> None:
        """Run the env's background tasks until a descriptor is readable or the time is up."""
        loop = self.loop
        assert loop is not None
        timer = loop.call_later(timeout, loop.stop)
        for each in sources:
            loop.add_reader(each, loop.stop)
        loop.run_forever()
        timer.cancel()
        for each in sources:
            loop.remove_reader(each)

    def before_fork(self) -> None:
        """End the idle threads, which a fork would believe it has, and wait on for ever."""
        if self.loop is not None:
            self._executor.shutdown(wait=False)
            self._new_executor(self.loop)

    def after_fork(self) -> None:
        """Put a new pair of sockets behind the wake-up descriptors, which the parent also has."""
        if self.wakeup_descriptors:
            for number, new in zip(self.wakeup_descriptors, socket.socketpair(), strict=True):
                with new:
                    new.setblocking(False)
                    os.dup2(new.fileno(), number, inheritable=False)

    def close(self) -> None:
        """Leave the context managers that `enter_context` entered."""
        for leaving in reversed(list(self._contexts)):
            self._leave(leaving)

    def _leave(self, leaving: asyncio.Event) -> None:
        if task := self._contexts.pop(leaving, None):
            leaving.set()
            self.run_briefly(asyncio.wait([task]))

    def _new_executor(self, loop: asyncio.AbstractEventLoop) -> None:
        self._executor = ThreadPoolExecutor()
        loop.set_default_executor(self._executor)
