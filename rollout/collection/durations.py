"""Measures how long a feeder's groups take, and how long its trainer waits."""

import math
import statistics
from collections.abc import Iterable
from time import monotonic

_MIN_REMEMBERED = 64
_JITTER = 0.1  # seconds, by which a busy machine may delay any group


class Durations:
    """Times groups on a clock that stands still while the feeder is paused."""

    def __init__(self) -> None:
        self.recent: list[tuple[float, int]] = []
        """The seconds and the versions that each of the latest groups took."""
        self.long_after = math.inf
        """The seconds of play after which a group counts as long: three times the median."""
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

    def add(self, groups: Iterable[tuple[float, int]], *, window: int) -> None:
        """Remember enough groups that the quickest or slowest of a `window` are not the median."""
        self.recent = [*self.recent, *groups][-max(2 * window, _MIN_REMEMBERED) :]
        self.long_after = 3 * statistics.median_low(each for each, _ in self.recent) + _JITTER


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
