"""Thresholds as people write them: `step.p99<250ms`, `error_rate<=1%`, `hosts>=2`."""

from operator import attrgetter
from typing import Self

from rollout_transports.errors import UsageError

from ..episodes.bounds import Bound
from ..pages.units import duration, percent
from .results import LevelResult

LATENCIES = [
    f"{phase}.{figure}"
    for phase in ("connect", "reset", "step", "episode")
    for figure in ("p50", "p90", "p95", "p99", "mean", "max")
]
SHARES = ["success_rate", "error_rate"]
OF_THE_WHOLE_TEST = ["hosts", "workers", "capacity", "slots"]
CHECKS = "check_failure_rate"
_ENOUGH = 100  # with fewer samples, one outlier would decide a p99


class Threshold(Bound):
    @classmethod
    def parse(cls, text: str) -> Self:
        bound = cls.read(text := "".join(text.lower().split()))
        if (
            not bound
            or bound.limit < 0
            or not (bound.is_share or bound.metric in LATENCIES + OF_THE_WHOLE_TEST)
        ):
            raise UsageError(
                f"cannot read the threshold {text!r}; write one like 'step.p99<250ms' (connect, "
                "reset, step or episode, with p50, p90, p95, p99, mean or max), 'error_rate<1%', "
                "'success_rate>=95%', 'check_failure_rate<1%', 'hosts>=2', 'workers>=2', "
                "'capacity>=64' or 'slots>=64', in quotes"
            )
        metric, unit, limit = bound.metric, bound.unit, bound.limit
        if metric in LATENCIES and unit not in ("ms", "s"):
            raise UsageError(f"the threshold {text!r} needs a unit of time; end it in ms or s")
        if bound.is_share and (unit not in ("", "%") or limit > 1 or (limit, unit) == (1, "")):
            raise UsageError(f"the threshold {text!r} needs a share; write it like 5% or 0.05")
        if metric in OF_THE_WHOLE_TEST and unit:
            raise UsageError(f"the threshold {text!r} needs a plain count; leave out the {unit}")
        return bound

    @property
    def is_on_checks(self) -> bool:
        return self.metric.partition(".")[0] == CHECKS

    @property
    def is_share(self) -> bool:
        return self.metric in SHARES or self.is_on_checks

    @property
    def check(self) -> str:
        """The name of the one check that it is on, if any."""
        return self.metric.partition(".")[2] if self.is_on_checks else ""

    def figure(self, level: LevelResult) -> float | None:
        if self.check:
            return next(it.failure_rate for it in level.checks if it.name.lower() == self.check)
        value: float | None = attrgetter(self.metric)(level)
        return value

    def breach_so_far(self, level: LevelResult, playing: int) -> str | None:
        """For a level that is still running, with `playing` episodes admitted and not ended."""
        return self.breach(self.figure(level)) if self._can_judge(level, playing) else None

    def _can_judge(self, level: LevelResult, playing: int) -> bool:
        if self.metric in LATENCIES:
            phase, figure = self.metric.split(".")
            samples: int = getattr(level, phase).count
            return samples >= (1 if figure == "max" and "<" in self.sign else _ENOUGH)
        if self.is_on_checks:
            counts = [it.episodes for it in level.checks if self.check in ("", it.name.lower())]
            return max(counts) >= _ENOUGH
        # Failures end sooner than successes, so the episodes in play are taken to succeed.
        bad = level.refused + level.failed + level.not_started
        episodes = bad + level.succeeded + playing
        share = bad if self.metric == "error_rate" else episodes - bad
        return episodes >= _ENOUGH and bool(self.breach(share / episodes))

    def show(self, value: float) -> str:
        show = duration if self.metric in LATENCIES else percent if self.is_share else str
        return show(value)
