"""What happened when, in a bounded number of intervals however long a level runs."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import zip_longest

_MOST_INTERVALS = 240
_BUCKET = 0.01  # wide, on a log scale, so that its middle is within 0.5%
_SHORTEST = 1e-7


@dataclass(slots=True)
class Interval:
    steps: int = 0
    succeeded: int = 0
    refused: int = 0
    failed: int = 0
    open: int = 0
    """The most sessions seen open."""
    slowest: float = 0
    """The longest wait for a connection or a reply that ended here."""
    waits: Counter[int] = field(default_factory=Counter)
    """All such waits, by bucket."""

    @property
    def median(self) -> float:
        left = self.waits.total() / 2
        for bucket, count in sorted(self.waits.items()):
            if (left := left - count) <= 0:
                return min(math.exp(bucket * _BUCKET), self.slowest)
        return 0

    def joined(self, other: "Interval", *, alongside: bool = False) -> "Interval":
        """With the one that follows it, or with one of a share that ran `alongside`."""
        return Interval(
            self.steps + other.steps,
            self.succeeded + other.succeeded,
            self.refused + other.refused,
            self.failed + other.failed,
            self.open + other.open if alongside else max(self.open, other.open),
            max(self.slowest, other.slowest),
            self.waits + other.waits,
        )


def bucketed(waits: Iterable[float]) -> Counter[int]:
    return Counter([round(math.log(each + _SHORTEST) / _BUCKET) for each in waits])


@dataclass
class Timeline:
    width: float = 0.25
    intervals: list[Interval] = field(default_factory=list)

    def add(self, seconds: float, part: Interval) -> None:
        while seconds >= self.width * _MOST_INTERVALS:
            self._widen()
        index = int(seconds / self.width)
        self.intervals += [Interval() for _ in range(len(self.intervals), index + 1)]
        self.intervals[index] = self.intervals[index].joined(part)

    def merge(self, other: "Timeline") -> None:
        """Add the timeline of a share that ran alongside."""
        other = Timeline(other.width, list(other.intervals))
        while self.width != other.width:
            (self if self.width < other.width else other)._widen()
        pairs = zip_longest(self.intervals, other.intervals, fillvalue=Interval())
        self.intervals = [ours.joined(theirs, alongside=True) for ours, theirs in pairs]

    def _widen(self) -> None:
        pairs = zip_longest(self.intervals[::2], self.intervals[1::2], fillvalue=Interval())
        self.intervals = [first.joined(second) for first, second in pairs]
        self.width *= 2
