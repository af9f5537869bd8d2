"""Tells long groups from ordinary ones, by how long the recent groups took."""

import math
import statistics
from collections import deque
from time import monotonic

_REMEMBERED = 64
_JITTER = 0.1  # seconds, by which a busy machine may delay any group


class Durations:
    """Times groups on a clock that stands still while the feeder is paused."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=_REMEMBERED)
        self._paused_at: float | None = None
        self._paused_for = 0.0

    def now(self) -> float:
        return (monotonic() if self._paused_at is None else self._paused_at) - self._paused_for

    def pause(self) -> None:
        if self._paused_at is None:
            self._paused_at = monotonic()

    def resume(self) -> None:
        if self._paused_at is not None:
            self._paused_for += monotonic() - self._paused_at
            self._paused_at = None

    def add(self, seconds: float) -> None:
        self._recent.append(seconds)

    def long_after(self, longest_in_play: float) -> float:
        """Return the seconds of play after which a group counts as long.

        That is twice the median. Once some group has taken longer than that, it is the time that
        nearly all the others end within, or every take would wait to find its long groups out.
        """
        if not self._recent:
            return math.inf
        limit = 2 * statistics.median_low(self._recent) + _JITTER
        if max(longest_in_play, *self._recent) <= limit:
            return limit
        ordinary = sorted(each for each in self._recent if each <= limit)
        return ordinary[len(ordinary) * 95 // 100]


class WaitingShare:
    """Measures the share of its time that a trainer spends waiting for its feeder."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._counted_to = self._waited = 0.0
        self._waits = 0

    def __enter__(self) -> None:
        self._count()
        self._waits += 1
        if self._since is None:
            self._since = self._counted_to

    def __exit__(self, *exc_info: object) -> None:
        self._count()
        self._waits -= 1

    def read(self) -> float:
        """Return the share since the last call, or since the first wait."""
        self._count()
        if self._since is None or self._counted_to == self._since:
            return 0.0
        share = self._waited / (self._counted_to - self._since)
        self._since, self._waited = self._counted_to, 0.0
        return share

    def _count(self) -> None:
        before, self._counted_to = self._counted_to, monotonic()
        if self._waits:
            self._waited += self._counted_to - before
