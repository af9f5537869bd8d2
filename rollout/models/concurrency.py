"""Keeps a busy model server's own queue, or its refusals, from failing requests."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

import anyio

_FEWEST_SLOTS = 16  # so that a server that refuses everything fails a run soon


class Congestion:
    """Adapts the number of requests in flight, and their timeouts, to how busy a server is.

    A request holds one of the `slots`, which are unlimited until the server refuses a request.
    """

    def __init__(self) -> None:
        self.slots = anyio.CapacityLimiter(sys.maxsize)
        self.last_reply = 0.0
        # For each request in flight, how many others have been answered since it was sent.
        self._waiting: dict[anyio.CancelScope, int] = {}
        self._most_waiting = 0

    @contextmanager
    def timeout(self, seconds: float) -> Iterator[None]:
        """Leave the block after `seconds`, not counting time in the server's queue."""
        with anyio.move_on_after(seconds) as scope:
            self._waiting[scope] = 0
            self._most_waiting = max(self._most_waiting, len(self._waiting))
            try:
                yield
            finally:
                del self._waiting[scope]

    def note_reply(self, timeout: float) -> None:
        """Add a slot, and restart the timeout of each request that may still be queued."""
        self.slots.total_tokens += 1
        self.last_reply, now = monotonic(), anyio.current_time()
        for scope, answered_since in self._waiting.items():
            self._waiting[scope] += 1
            is_stale = scope.deadline < now + 0.99 * timeout  # moving a timer is slow
            if answered_since < self._most_waiting - 1 and is_stale:
                scope.deadline = now + timeout

    def note_refusal(self) -> None:
        """Cut the slots to the number of requests that the server is holding."""
        self.slots.total_tokens = max(len(self._waiting), _FEWEST_SLOTS)
