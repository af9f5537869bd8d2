"""An event loop on its own thread, for callers that do not await."""

import atexit
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack
from typing import Any, TypeVar

from anyio.from_thread import start_blocking_portal

from .errors import UsageError

T = TypeVar("T")

_UNWIND_TIMEOUT = 5


class LoopThread:
    """An event loop on a daemon thread. It runs until `close`, or the interpreter's exit."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._closed = False
        self._entered = AsyncExitStack()
        self._thread = ExitStack()
        self._portal = self._thread.enter_context(start_blocking_portal(name="rollout-io"))
        atexit.register(self.close)

    @classmethod
    def holding(cls, manager: AbstractAsyncContextManager[Any]) -> "LoopThread":
        """Start a thread and enter `manager` on it. If that fails, the thread is stopped."""
        thread = cls()
        try:
            thread.enter(manager)
        except BaseException:
            thread.close()
            raise
        return thread

    def run(self, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Run `function(*args)` on the loop and return its result. Ctrl-C cancels it."""
        if self._closed:
            raise UsageError("this is already closed; make a new one")
        return self._run(function, *args)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Call a plain function on the loop's thread."""

        async def call() -> T:
            return function(*args)

        return self.run(call)

    def enter(self, manager: AbstractAsyncContextManager[T]) -> T:
        """Enter a context that lasts until `close`. It must allow leaving from another task."""
        return self.run(lambda: self._entered.enter_async_context(manager))

    def close(self) -> None:
        """Leave the entered contexts and stop the thread. A second call does nothing."""
        if self._closed or self._process != os.getpid():  # a forked child has no such thread
            return
        self._closed = True
        atexit.unregister(self.close)
        with self._thread:
            try:
                self._run(self._entered.aclose)
            finally:
                self._portal.call(self._portal.stop, True)

    def _run(self, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        if self._process != os.getpid():
            raise UsageError("this was opened before a fork; open a new one in the child process")
        unwound = threading.Event()

        async def tracked() -> T:
            try:
                return await function(*args)
            finally:
                unwound.set()

        future = self._portal.start_task_soon(tracked)
        try:
            return future.result()
        except CancelledError:
            raise UsageError("this was closed by another thread during the call") from None
        except BaseException:
            if future.cancel():  # so that the caller's next call finds its sessions free
                unwound.wait(_UNWIND_TIMEOUT)
            raise
