"""A level's figures over time, in a bounded number of intervals however long it runs."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import zip_longest

_MAX_INTERVALS = 240
_BUCKET = 0.01  # a bucket's width on a log scale, which puts its middle within 0.5%
_EPSILON = 1e-7  # keeps a wait of 0 out of the logarithm


@dataclass(slots=True)
class Interval:
    """The counts and the waits of one stretch of time."""

    steps: int = 0
    succeeded: int = 0
    refused: int = 0
    failed: int = 0
    open: int = 0
    """The most sessions seen open."""
    slowest: float = 0
    """The longest wait for a connection or a reply that ended in this interval."""
    waits: Counter[int] = field(default_factory=Counter)
    """All such waits, by bucket."""

    @property
    def median(self) -> float:
        left = self.waits.total() / 2
        for bucket, count in sorted(self.waits.items()):
            if (left := left - count) <= 0:
                return min(math.exp(bucket * _BUCKET), self.slowest)
        return 0

    def joined(self, other: "Interval", *, concurrent: bool = False) -> "Interval":
        """Combine with the next interval, or with the same one of a `concurrent` process."""
        return Interval(
            self.steps + other.steps,
            self.succeeded + other.succeeded,
            self.refused + other.refused,
            self.failed + other.failed,
            self.open + other.open if concurrent else max(self.open, other.open),
            max(self.slowest, other.slowest),
            self.waits + other.waits,
        )


def bucketed(waits: Iterable[float]) -> Counter[int]:
    """Count the waits by bucket. This runs for every step, and is cheaper than a sketch."""
    return Counter([round(math.log(each + _EPSILON) / _BUCKET) for each in waits])


@dataclass
class Timeline:
    """Consecutive intervals of `width` seconds. The width doubles when there are too many."""

    width: float = 0.25
    intervals: list[Interval] = field(default_factory=list)

    def add(self, seconds: float, part: Interval) -> None:
        while seconds >= self.width * _MAX_INTERVALS:
            self._widen()
        index = int(seconds / self.width)
        self.intervals += [Interval() for _ in range(len(self.intervals), index + 1)]
        self.intervals[index] = self.intervals[index].joined(part)

    def merge(self, other: "Timeline") -> None:
        """Add the timeline of another process that ran at the same time."""
        other = Timeline(other.width, list(other.intervals))
        while self.width != other.width:
            (self if self.width < other.width else other)._widen()
        pairs = zip_longest(self.intervals, other.intervals, fillvalue=Interval())
        self.intervals = [ours.joined(theirs, concurrent=True) for ours, theirs in pairs]

    def _widen(self) -> None:
        pairs = zip_longest(self.intervals[::2], self.intervals[1::2], fillvalue=Interval())
        self.intervals = [first.joined(second) for first, second in pairs]
        self.width *= 2
