"""The raw counters, histograms and timeline of one level, and the timer that samples them."""

import asyncio
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import zip_longest
from time import monotonic, process_time
from typing import Any, Literal, TypeAlias

from ddsketch import DDSketch

from .causes import Cause

_MAX_INTERVALS = 240
_BUCKET = 0.01  # a bucket's width on a log scale, which puts its middle within 0.5%
_EPSILON = 1e-7  # keeps a wait of 0 out of the logarithm
Stop: TypeAlias = Literal["rate_limited", "unreachable", "threshold", "interrupted"]

# A server chooses these names, so it must not be able to make the counters grow for ever.
_MAX_CAUSES = 100
_MAX_WORKERS = 4096
_HOST_FIELDS = ("host_url", "hostname", "host")
_MERGED_BY_MAX = ("seconds", "cpu")  # all other numbers are summed
_SAMPLE_SECONDS = 0.05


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
    """Consecutive intervals of `width` seconds. The width doubles to bound their number."""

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


def _histogram() -> DDSketch:
    return DDSketch(relative_accuracy=0.005)


@dataclass
class Measurement:
    """The running totals of one level. It pickles, merges, and does not grow with time."""

    succeeded: int = 0
    refused: int = 0
    failures: Counter[Cause] = field(default_factory=Counter)
    examples: dict[Cause, str] = field(default_factory=dict)
    not_started: int = 0
    own_refusals: int = 0
    abandoned: int = 0
    """Sessions that ended without a clean close, so their slots may still be taken."""
    requests: int = 0
    steps: int = 0
    open: int = 0
    peak: int = 0
    workers: Counter[tuple[str | None, str | None]] = field(default_factory=Counter)
    """Episodes by host and process id."""
    checked: Counter[str | None] = field(default_factory=Counter)
    check_failures: Counter[str | None] = field(default_factory=Counter)
    """Episodes that each check saw, and that it failed. `None` stands for any check."""

    connect: DDSketch = field(default_factory=_histogram)
    reset: DDSketch = field(default_factory=_histogram)
    step: DDSketch = field(default_factory=_histogram)
    episode: DDSketch = field(default_factory=_histogram)
    recent_peak: int = 0
    recent_waits: list[float] = field(default_factory=list)
    """The most sessions open, and every wait, since the last sample for the timeline."""
    timeline: Timeline = field(default_factory=Timeline)

    seconds: float = 0
    cpu_seconds: float = 0
    cpu: float = 0
    """The share of a core that the busiest generator used."""
    loop_lag: DDSketch = field(default_factory=_histogram)
    stopped: Stop | None = None
    reruns: int = 0
    """How often the level was started again because one of its generators died."""

    @property
    def failed(self) -> int:
        return self.failures.total()

    def admit(self) -> None:
        self.open += 1
        self.recent_peak = max(self.recent_peak, self.open)
        self.peak = max(self.peak, self.open)

    def record_wait(self, histogram: DDSketch, seconds: float) -> None:
        histogram.add(seconds)
        self.recent_waits.append(seconds)

    def fail(self, cause: Cause, example: str) -> None:
        if cause not in self.failures and len(self.failures) >= _MAX_CAUSES:
            cause = Cause(cause.kind, cause.phase)
        self.failures[cause] += 1
        self.examples.setdefault(cause, example[:500])

    def count_worker(self, observation: dict[str, Any]) -> bool:
        """Count an episode for the worker that the observation names, if it names one."""
        host = next(filter(None, map(observation.get, _HOST_FIELDS)), None)
        pid = observation.get("pid")
        if not (host or pid):
            return False
        worker = (str(host)[:100] if host else None, str(pid)[:20] if pid else None)
        if worker in self.workers or len(self.workers) < _MAX_WORKERS:
            self.workers[worker] += 1
        return True

    def merge(self, other: "Measurement") -> None:
        """Add what another process measured for the same level at the same time."""
        for name, theirs in vars(other).items():
            ours = getattr(self, name)
            if isinstance(ours, DDSketch | Timeline):
                ours.merge(theirs)
            elif isinstance(ours, int | float | Counter):
                setattr(self, name, max(ours, theirs) if name in _MERGED_BY_MAX else ours + theirs)
        self.examples = other.examples | self.examples
        self.stopped = self.stopped or other.stopped


class Sampler:
    """Updates a measurement's timeline, CPU use and loop lag on a timer, while its block runs."""

    def __init__(self, measurement: Measurement) -> None:
        self._measurement = measurement
        self._last_counts = (0, 0, 0, 0)

    def __enter__(self) -> None:
        self._started, self._cpu_before = monotonic(), process_time()
        self._schedule()

    def __exit__(self, *exc_info: object) -> None:
        self._timer.cancel()
        self._sample()

    def _schedule(self) -> None:
        # Ticks keep to a grid, so that each interval of the timeline gets as many as the next.
        now = monotonic()
        wait = _SAMPLE_SECONDS - (now - self._started) % _SAMPLE_SECONDS
        self._due = now + wait
        self._timer = asyncio.get_running_loop().call_later(wait, self._tick)

    def _tick(self) -> None:
        self._sample()
        self._schedule()

    def _sample(self) -> None:
        measured, now = self._measurement, monotonic()
        if (lag := now - self._due) >= 0:
            # A long stall is one late tick, but it stands for every tick that it kept from firing.
            measured.loop_lag.add(lag, weight=1 + lag // _SAMPLE_SECONDS)
        measured.seconds = now - self._started
        measured.cpu_seconds = process_time() - self._cpu_before
        measured.cpu = measured.cpu_seconds / max(measured.seconds, _SAMPLE_SECONDS)

        counts = (measured.steps, measured.succeeded, measured.refused, measured.failed)
        steps, succeeded, refused, failed = map(int.__sub__, counts, self._last_counts)
        slowest, waits = max(measured.recent_waits, default=0), bucketed(measured.recent_waits)
        interval = Interval(steps, succeeded, refused, failed, measured.recent_peak, slowest, waits)
        measured.timeline.add(max(measured.seconds - _SAMPLE_SECONDS / 2, 0), interval)
        self._last_counts, measured.recent_peak, measured.recent_waits = counts, measured.open, []
