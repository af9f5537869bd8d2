"""Thresholds as people write them: `step.p99<250ms`, `error_rate<=1%`, `hosts>=2`."""

from typing import Self

from rollout_transports.errors import UsageError

from ..episodes.bounds import Bound
from ..pages.units import duration, percent

LATENCIES = [
    f"{phase}.{figure}"
    for phase in ("connect", "reset", "step", "episode")
    for figure in ("p50", "p90", "p95", "p99", "mean", "max")
]
SHARES = ["success_rate", "error_rate"]
OF_THE_WHOLE_TEST = ["hosts", "workers", "capacity"]


class Threshold(Bound):
    @classmethod
    def parse(cls, text: str) -> Self:
        bound = cls.read(text := "".join(text.lower().split()))
        if (
            not bound
            or bound.limit < 0
            or bound.metric not in LATENCIES + SHARES + OF_THE_WHOLE_TEST
        ):
            raise UsageError(
                f"cannot read the threshold {text!r}; write one like 'step.p99<250ms' (connect, "
                "reset, step or episode, with p50, p90, p95, p99, mean or max), 'error_rate<1%', "
                "'success_rate>=95%', 'hosts>=2', 'workers>=2' or 'capacity>=64', in quotes"
            )
        metric, unit, limit = bound.metric, bound.unit, bound.limit
        if metric in LATENCIES and unit not in ("ms", "s"):
            raise UsageError(f"the threshold {text!r} needs a unit of time; end it in ms or s")
        if metric in SHARES and (unit not in ("", "%") or limit > 1 or (limit, unit) == (1, "")):
            raise UsageError(f"the threshold {text!r} needs a share; write it like 5% or 0.05")
        if metric in OF_THE_WHOLE_TEST and unit:
            raise UsageError(f"the threshold {text!r} needs a plain count; leave out the {unit}")
        return bound

    def show(self, value: float) -> str:
        show = duration if self.metric in LATENCIES else percent if self.metric in SHARES else str
        return show(value)
