"""What one level measured. It pickles, merges, and does not grow with the level's length."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from ddsketch import DDSketch

from .causes import Cause
from .timeline import Timeline

Stop: TypeAlias = Literal["rate_limited", "unreachable", "threshold", "interrupted"]

# A server chooses these names, so it must not be able to make the counters grow for ever.
_MOST_CAUSES = 100
_MOST_WORKERS = 4096
_HOST_FIELDS = ("host_url", "hostname", "host")
_GREATEST = ("seconds", "cpu")  # when shares are merged; other numbers are summed


def _histogram() -> DDSketch:
    return DDSketch(relative_accuracy=0.005)


@dataclass
class Measurement:
    succeeded: int = 0
    refused: int = 0
    failures: Counter[Cause] = field(default_factory=Counter)
    examples: dict[Cause, str] = field(default_factory=dict)
    not_started: int = 0
    own_refusals: int = 0
    abandoned: int = 0
    """Sessions that ended without the server's goodbye, so their slots may still be taken."""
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
    fullest: int = 0
    waits: list[float] = field(default_factory=list)
    """The most sessions open, and every wait, since the timeline was last sampled."""
    timeline: Timeline = field(default_factory=Timeline)

    seconds: float = 0
    cpu_seconds: float = 0
    cpu: float = 0
    """The share of a core that the busiest generator used."""
    loop_lag: DDSketch = field(default_factory=_histogram)
    stopped: Stop | None = None
    reruns: int = 0
    """Times that the level was begun again because one of its generators died."""

    @property
    def failed(self) -> int:
        return self.failures.total()

    def admit(self) -> None:
        self.open += 1
        self.fullest = max(self.fullest, self.open)
        self.peak = max(self.peak, self.open)

    def time(self, histogram: DDSketch, seconds: float) -> None:
        histogram.add(seconds)
        self.waits.append(seconds)

    def fail(self, cause: Cause, example: str) -> None:
        if cause not in self.failures and len(self.failures) >= _MOST_CAUSES:
            cause = Cause(cause.kind, cause.phase)
        self.failures[cause] += 1
        self.examples.setdefault(cause, example[:500])

    def place(self, observation: dict[str, Any]) -> bool:
        """Count an episode for the worker that the observation names, if it names one."""
        host = next(filter(None, map(observation.get, _HOST_FIELDS)), None)
        pid = observation.get("pid")
        if not (host or pid):
            return False
        worker = (str(host)[:100] if host else None, str(pid)[:20] if pid else None)
        if worker in self.workers or len(self.workers) < _MOST_WORKERS:
            self.workers[worker] += 1
        return True

    def merge(self, other: "Measurement") -> None:
        """Add what another share of the level measured at the same time."""
        for name, theirs in vars(other).items():
            ours = getattr(self, name)
            if isinstance(ours, DDSketch | Timeline):
                ours.merge(theirs)
            elif isinstance(ours, int | float | Counter):
                setattr(self, name, max(ours, theirs) if name in _GREATEST else ours + theirs)
        self.examples = other.examples | self.examples
        self.stopped = self.stopped or other.stopped
