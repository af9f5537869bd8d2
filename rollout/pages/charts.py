"""Draws inline SVG charts. Positions are percentages, so text keeps its size at any width."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from markupsafe import Markup

from .html import templates

Format = Callable[[float], str]


def _short_number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


@dataclass(frozen=True)
class Axis:
    """A chart's scale: its tick values, and the function that labels them."""

    ticks: Sequence[float]
    log: bool = False
    label: Format = _short_number

    @classmethod
    def over(
        cls, values: Iterable[float], *, log: bool = False, label: Format = _short_number
    ) -> Self:
        """Return an axis that covers the values and ends on round numbers. `log` needs them > 0."""
        values = list(values) or [1]
        low, high = min(values), max(values)
        if log:
            first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
            return cls(
                [10.0**power for power in range(first, max(last, first + 1) + 1)], log, label
            )
        if math.isclose(low, high, abs_tol=1e-300):
            low, high = min(low, 0), max(high, 0) if abs(high) > 1e-300 else 1
        rough = (high - low) / 4
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * each for each in (1, 2, 2.5, 5, 10, 20) if unit * each >= rough)
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return cls([step * index for index in range(first, last + 1)], log, label)

    def at(self, value: float) -> float:
        """Return how far along the axis the value is, from 0 to 100."""
        scale: Callable[[float], float] = math.log10 if self.log else float
        low, high = scale(self.ticks[0]), scale(self.ticks[-1])
        return round(100 * (scale(value) - low) / (high - low), 2)


def line_chart(
    series: Mapping[str, Sequence[tuple[float, float]]],
    *,
    title: str,
    x_title: str,
    y_label: Format = _short_number,
    log_x: bool = False,
    marks: Mapping[str, float] | None = None,
) -> Markup:
    """Draw one line of (x, y) points for each name, and a vertical line at each of `marks`."""
    points = [point for line in series.values() for point in line]
    marks = marks or {}
    x = Axis.over([*(x for x, _ in points), *marks.values()], log=log_x)
    y = Axis.over([0, *(y for _, y in points)], label=y_label)
    return _draw("line_chart", series, title, x_title, marks, x, y)


def _draw(macro: str, *arguments: Any, **keywords: Any) -> Markup:
    module = templates().get_template("charts.html").module
    return Markup(getattr(module, macro)(*arguments, **keywords))


# These need no Python, so their arguments are described with the macros, in charts.html.
histogram = partial(_draw, "histogram")
interval_bar = partial(_draw, "interval_bar")
ruler = partial(_draw, "ruler")
