"""A bound on a figure, as people write it: `mean>=0.8`, `step.p99<250ms`."""

import operator
import re
from dataclasses import dataclass
from typing import Self

_FORM = re.compile(
    r"(?P<metric>\w+(\.\w+)?)(?P<sign>[<>]=?)(?P<limit>-?(\d{1,12}(\.\d*)?|\.\d+))(?P<unit>ms|s|%|)"
)
_SIGNS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_SCALES = {"": 1, "s": 1, "ms": 1000, "%": 100}


@dataclass(frozen=True)
class Bound:
    """A parsed threshold. `limit` is in seconds or a share, whichever `unit` it was written in."""

    text: str
    metric: str
    sign: str
    limit: float
    unit: str

    @classmethod
    def read(cls, text: str) -> Self | None:
        """Parse `text`, or return `None` if it is not a bound."""
        if not (match := _FORM.fullmatch(text := "".join(text.split()))):
            return None
        limit = float(match["limit"]) / _SCALES[match["unit"]]
        return cls(text, match["metric"], match["sign"], limit, match["unit"])

    def breach(self, value: float | None) -> str | None:
        """Describe how `value` misses the bound, or return `None`. No value always misses."""
        if value is None:
            return f"{self.text} (not measured)"
        holds = _SIGNS[self.sign](value, self.limit)
        return None if holds else f"{self.text} (was {self.show(value)})"

    def show(self, value: float) -> str:
        return f"{value:.6g}"
