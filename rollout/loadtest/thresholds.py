"""Parses and applies thresholds such as `step.p99<250ms`, `error_rate<=1%` and `hosts>=2`."""

from operator import attrgetter
from typing import Self

from rollout_transports.errors import UsageError

from ..episodes.bounds import Bound
from ..pages.units import duration, percent
from .results import LevelResult

LATENCY_METRICS = [
    f"{phase}.{figure}"
    for phase in ("connect", "reset", "step", "episode")
    for figure in ("p50", "p90", "p95", "p99", "mean", "max")
]
RATE_METRICS = ["success_rate", "error_rate"]
TEST_METRICS = ["hosts", "workers", "capacity", "slots"]
_CHECK_METRIC = "check_failure_rate"
_MIN_SAMPLES = 100  # with fewer samples, one outlier would decide a p99


class Threshold(Bound):
    """A bound that a level, or the whole load test, must meet to pass."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a threshold. Raises `UsageError` if its metric or its unit is unknown."""
        bound = cls.read(text := "".join(text.lower().split()))
        if (
            not bound
            or bound.limit < 0
            or not (bound.is_rate or bound.metric in LATENCY_METRICS + TEST_METRICS)
        ):
            raise UsageError(
                f"cannot read the threshold {text!r}; write one like 'step.p99<250ms' (connect, "
                "reset, step or episode, with p50, p90, p95, p99, mean or max), 'error_rate<1%', "
                "'success_rate>=95%', 'check_failure_rate<1%', 'hosts>=2', 'workers>=2', "
                "'capacity>=64' or 'slots>=64', in quotes"
            )
        metric, unit, limit = bound.metric, bound.unit, bound.limit
        if metric in LATENCY_METRICS and unit not in ("ms", "s"):
            raise UsageError(f"the threshold {text!r} needs a unit of time; end it in ms or s")
        if bound.is_rate and (unit not in ("", "%") or limit > 1 or (limit, unit) == (1, "")):
            raise UsageError(f"the threshold {text!r} needs a share; write it like 5% or 0.05")
        if metric in TEST_METRICS and unit:
            raise UsageError(f"the threshold {text!r} needs a plain count; leave out the {unit}")
        return bound

    @property
    def is_on_checks(self) -> bool:
        return self.metric.partition(".")[0] == _CHECK_METRIC

    @property
    def is_rate(self) -> bool:
        return self.metric in RATE_METRICS or self.is_on_checks

    @property
    def check(self) -> str:
        """The name of the one check that the threshold applies to, or else an empty string."""
        return self.metric.partition(".")[2] if self.is_on_checks else ""

    def figure(self, level: LevelResult) -> float | None:
        if self.check:
            return {each.name.lower(): each.failure_rate for each in level.checks}[self.check]
        value: float | None = attrgetter(self.metric)(level)
        return value

    def breach_so_far(self, level: LevelResult, playing: int) -> str | None:
        """Return the breach of a running level with `playing` open episodes, if it is clear yet."""
        return self.breach(self.figure(level)) if self._can_judge(level, playing) else None

    def _can_judge(self, level: LevelResult, playing: int) -> bool:
        if self.metric in LATENCY_METRICS:
            phase, figure = self.metric.split(".")
            samples: int = getattr(level, phase).count
            return samples >= (1 if figure == "max" and "<" in self.sign else _MIN_SAMPLES)
        if self.is_on_checks:
            checks = (each for each in level.checks if self.check in ("", each.name.lower()))
            return max(each.episodes for each in checks) >= _MIN_SAMPLES
        # Failures end sooner than successes, so the episodes in play are taken to succeed.
        bad = level.refused + level.failed + level.not_started
        episodes = bad + level.succeeded + playing
        share = bad if self.metric == "error_rate" else episodes - bad
        return episodes >= _MIN_SAMPLES and bool(self.breach(share / episodes))

    def show(self, value: float) -> str:
        show = duration if self.metric in LATENCY_METRICS else percent if self.is_rate else str
        return show(value)
