"""A semaphore whose size can change, and that tasks of several event loops can share."""

import asyncio
import threading
from collections import deque
from concurrent.futures import Future


class Slots:
    """Lets in `size` tasks at once, in the order in which they came."""

    def __init__(self, size: float) -> None:
        self.size, self.held = size, 0
        self._waiters: deque[Future[None]] = deque()
        self._lock = threading.Lock()

    async def acquire(self, *, first: bool = False) -> None:
        """Wait for a slot. With `first`, go to the front of the queue."""
        with self._lock:
            if self.held < self.size:
                self.held += 1
                return
            waiter: Future[None] = Future()
            (self._waiters.appendleft if first else self._waiters.append)(waiter)
        try:
            await asyncio.wrap_future(waiter)
        except BaseException:
            if not waiter.cancel():  # it was given a slot in the meantime
                self.release()
            raise

    def release(self) -> None:
        with self._lock:
            self.held -= 1
            self._admit()

    def resize(self, size: float) -> None:
        with self._lock:
            self.size = size
            self._admit()

    def _admit(self) -> None:
        while self._waiters and self.held < self.size:
            if (waiter := self._waiters.popleft()).set_running_or_notify_cancel():
                self.held += 1
                waiter.set_result(None)
