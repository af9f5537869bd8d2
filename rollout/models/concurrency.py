"""Keeps a busy model server's own queue, or its refusals, from failing requests."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

import anyio

from rollout_transports.backoff import Backoff
from rollout_transports.errors import ConnectFailed

from .slots import Slots

_REPLIES_PER_SLOT = 16  # after a cut, before more slots are tried


class Congestion:
    """Finds how many requests a server takes at once, and holds all back when it asks for a pause.

    The `slots` are unlimited until refusals cut them to what the server was holding. After some
    replies for each of those, every further reply adds a slot.
    """

    def __init__(self) -> None:
        self.slots = Slots(math.inf)
        self.in_flight: set[object] = set()
        self.last_reply = self.paused_until = self._asked_until = 0.0
        self._refusal: ConnectFailed | None = None
        self._refusals_in_a_row = self._refused_alone = self._replies_until_growth = 0

    @property
    def is_paused(self) -> bool:
        return monotonic() < self.paused_until

    def note_reply(self) -> None:
        self.last_reply, self._refusals_in_a_row, self._refused_alone = monotonic(), 0, 0
        if self._replies_until_growth:
            self._replies_until_growth -= 1
        elif self.slots.size < math.inf:
            self.slots.resize(self.slots.size + 1)

    def note_refusal(self, refusal: ConnectFailed, backoff: Backoff) -> None:
        """Cut the slots, and begin a pause if the server asks for one or takes nothing at all."""
        self._refusals_in_a_row += 1
        self._asked_until = max(self._asked_until, monotonic() + (refusal.retry_after or 0))
        if not self.in_flight:
            self._refused_alone += 1
            refusal.retry_after = refusal.retry_after or backoff.pause(self._refused_alone)
        if refusal.retry_after and (until := monotonic() + refusal.retry_after) > self.paused_until:
            self._refusal, self.paused_until = copy.copy(refusal), until
        # Providers refuse now and then under any load, but a full server refuses the next too.
        if refusal.retry_after or self._refusals_in_a_row > 1:
            size = int(max(min(len(self.in_flight), self.slots.size), 1))
            self.slots.resize(size)
            # A further cut does not put off the growth, or stray refusals would stop it for good.
            replies = _REPLIES_PER_SLOT * size
            self._replies_until_growth = min(self._replies_until_growth or replies, replies)

    def require_no_pause(self, *, is_last_try: bool) -> None:
        """Raise the refusal that began a pause, if one is going on, with the time that is left.

        Only the server can hold back a last try, or a request could fail for others' refusals.
        """
        until = self._asked_until if is_last_try else self.paused_until
        if self._refusal and (left := until - monotonic()) > 0:
            refusal = copy.copy(self._refusal)
            refusal.retry_after = left
            raise refusal


class QueueTimeouts:
    """Times requests out after `seconds`, not counting their time in the server's own queue."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        # For each request in flight, how many others had been answered when it was sent.
        self._waiting: dict[anyio.CancelScope, int] = {}
        self._replies = self._most_waiting = 0
        self._restarted = -math.inf

    @contextmanager
    def timeout(self) -> Iterator[anyio.CancelScope]:
        """Leave the block when its request has timed out."""
        with anyio.move_on_after(self.seconds) as scope:
            self._waiting[scope] = self._replies
            self._most_waiting = max(self._most_waiting, len(self._waiting))
            try:
                yield scope
            finally:
                del self._waiting[scope]

    def note_reply(self) -> None:
        """Restart the timeout of each request that may still be queued."""
        self._replies += 1
        if (now := monotonic()) < self._restarted + self.seconds / 100:  # moving timers is slow
            return
        self._restarted, deadline = now, anyio.current_time() + self.seconds
        for scope, replies_before in self._waiting.items():
            if self._replies - replies_before < self._most_waiting:
                scope.deadline = deadline
