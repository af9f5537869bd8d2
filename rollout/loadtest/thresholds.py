"""Thresholds as people write them: `step.p99<250ms`, `error_rate<=1%`, `hosts>=2`."""

import operator
import re
from dataclasses import dataclass
from typing import Self

from rollout_transports.errors import UsageError

from ..pages.units import duration, percent

_FORM = re.compile(
    r"(?P<metric>[a-z_]+(\.\w+)?)(?P<sign>[<>]=?)(?P<limit>\d{1,12}(\.\d*)?|\.\d+)(?P<unit>ms|s|%|)"
)
_SIGNS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_SCALES = {"": 1, "s": 1, "ms": 1000, "%": 100}

LATENCIES = [
    f"{phase}.{figure}"
    for phase in ("connect", "reset", "step", "episode")
    for figure in ("p50", "p90", "p95", "p99", "mean", "max")
]
SHARES = ["success_rate", "error_rate"]
OF_THE_WHOLE_TEST = ["hosts", "workers", "capacity"]


@dataclass(frozen=True)
class Threshold:
    text: str
    metric: str
    sign: str
    limit: float

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _FORM.fullmatch(text := "".join(text.lower().split()))
        if not match or match["metric"] not in LATENCIES + SHARES + OF_THE_WHOLE_TEST:
            raise UsageError(
                f"cannot read the threshold {text!r}; write one like 'step.p99<250ms' (connect, "
                "reset, step or episode, with p50, p90, p95, p99, mean or max), 'error_rate<1%', "
                "'success_rate>=95%', 'hosts>=2', 'workers>=2' or 'capacity>=64', in quotes"
            )
        metric, unit = match["metric"], match["unit"]
        limit = float(match["limit"]) / _SCALES[unit]
        if metric in LATENCIES and unit not in ("ms", "s"):
            raise UsageError(f"the threshold {text!r} needs a unit of time; end it in ms or s")
        if metric in SHARES and (unit not in ("", "%") or limit > 1 or (limit, unit) == (1, "")):
            raise UsageError(f"the threshold {text!r} needs a share; write it like 5% or 0.05")
        if metric in OF_THE_WHOLE_TEST and unit:
            raise UsageError(f"the threshold {text!r} needs a plain count; leave out the {unit}")
        return cls(text, metric, match["sign"], limit)

    def breach(self, value: float | None) -> str | None:
        """What is wrong, if anything. A figure that was never measured meets no threshold."""
        if value is None:
            return f"{self.text} (not measured)"
        if _SIGNS[self.sign](value, self.limit):
            return None
        show = duration if self.metric in LATENCIES else percent if self.metric in SHARES else str
        return f"{self.text} (was {show(value)})"
