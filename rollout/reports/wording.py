"""Figures as words, the same in the terminal and on the page."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from .results import CellScore, Comparison, Curve, Point, Scores

NOTHING = "\N{EN DASH}"


def compact(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def number(value: float | None, sign: str = "") -> str:
    if value is None:
        return NOTHING
    if abs(value) < 1e-15:
        return "0.000"
    if not 0.001 <= abs(value) < 1e9:
        return f"{value:{sign}.2g}"
    return f"{value:{sign},.{3 if abs(value) < 10 else 2 if abs(value) < 1000 else 0}f}"


def span(interval: tuple[float, float] | None, sign: str = "") -> str:
    return " to ".join(number(end, sign) for end in interval) if interval else NOTHING


def percent(share: float | None) -> str:
    if share is None:
        return NOTHING
    return f"{min(max(share, 0.001), 0.999) if 0 < share < 1 else share:.1%}"  # 100% means all


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:,.1f} s"


def steps(cell: CellScore) -> str:
    return NOTHING if cell.mean_steps is None else f"{cell.mean_steps:,.1f}"


def tokens(total: int | None) -> str:
    return NOTHING if total is None else f"{total:,}"


def p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def tallied(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{amount:,} {name}" for name, amount in counts.items() if amount)


def verdict(pair: Comparison) -> str:
    if pair.withheld:
        return f"no verdict: {pair.withheld}"
    if pair.better is not None:
        return f"{pair.better} is better"
    return "tied on every task" if pair.ties == pair.tasks else "too close to call"


def scored(cell: CellScore) -> str:
    return f"{cell.scored:,}" + f" of {cell.episodes:,}" * (cell.scored < cell.episodes)


def metric_names(cells: Iterable[CellScore]) -> list[str]:
    return list(dict.fromkeys(name for cell in cells for name in cell.metrics))


def parts_of(cell: CellScore, report: Scores) -> list[CellScore]:
    return [each for each in report.parts if (each.directory, each.id) == (cell.directory, cell.id)]


def shown_ks(cells: Iterable[CellScore], most: int) -> list[int]:
    """The largest few, without pass@1, which says what the success rate does."""
    return sorted({k for cell in cells for k in cell.pass_at} - {1})[-most:]


def stretch(point: Point) -> str:
    return f"{point.first:,}" + f" to {point.last:,}" * (point.last > point.first)


def curve_name(curve: Curve, report: Scores) -> str:
    several = len({each.directory for each in report.curves}) > 1
    return curve.env + f" ({curve.directory})" * several
