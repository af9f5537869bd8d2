"""Formats a report's figures as text, the same in the terminal and on the page."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..episodes.group_scoring import GROUP_SCORE
from ..pages.units import counted
from ..runs.player_scores import PlayerScore
from ..runs.result import CellResult
from .results import CellScore, Comparison, Curve, Point, Scores

NOTHING = "\N{EN DASH}"


def compact(value: Any) -> str:
    """Return a string as it is, and anything else as JSON."""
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


def headline(cell: CellScore) -> str:
    """Format the mean, or its range if too many episodes are unknown."""
    if cell.ok or not cell.unknown or cell.mean_range is None:
        return number(cell.mean)
    return span(cell.mean_range)


def interval(cell: CellScore) -> str:
    """Format the 95% interval, unless the cell is not `ok`, where it would mislead."""
    return span(cell.interval if cell.ok else None)


def success(cell: CellScore) -> str:
    low, high = cell.success_range or (0, 0)
    return (
        percent(cell.success_rate)
        if cell.ok or low == high
        else f"{percent(low)} to {percent(high)}"
    )


def metric(cell: CellScore, name: str) -> str:
    low, high = cell.metric_ranges.get(name) or (0, 0)
    return number(cell.metrics.get(name)) if cell.ok or low == high else span((low, high))


def facts(cell: CellScore | CellResult) -> dict[str, str]:
    """Return what a reader should know about a mean, by heading."""
    said = {
        f"mean {path}": f"{mean:.4g}, the env's own score; --score {path} would use it"
        for path, mean in cell.own_scores.items()
    }
    if player := cell.player if isinstance(cell, CellScore) else cell.figures.players.headline:
        said["whose mean"] = f"the player {player}"
    if cell.null_rewards:
        said["null rewards"] = (
            f"{counted(cell.null_rewards, 'step')} among paid ones, which add nothing. "
            "OpenEnv's server sends NaN as null"
        )
    if cell.wire:
        said["wire"] = " ".join(f"{key}={value}" for key, value in cell.wire.items())
    return said


def player_columns(players: Sequence[PlayerScore]) -> dict[str, list[str]]:
    """Return the columns of a table of players. One that kept its seat has a single line."""
    lines = Counter(each.player for each in players)
    shown = [each for each in players if each.seat is not None or lines[each.player] != 2]
    columns = {
        "player": [each.player for each in shown],
        "seat": ["all" if each.seat is None else each.seat for each in shown],
        "mean": [number(each.mean) for each in shown],
        "95% interval": [span(each.interval) for each in shown],
        "range": [span(each.mean_range) for each in shown],
        "won": [f"{round(each.wins, 1):,}" for each in shown],
        "drew": [f"{round(each.draws, 1):,}" for each in shown],
        "lost": [f"{round(each.losses, 1):,}" for each in shown],
        "win rate": [percent(each.win_rate) for each in shown],
    }
    if not any(each.mean_range and each.mean_range[0] < each.mean_range[1] for each in shown):
        del columns["range"]
    return columns


def use(cell: CellScore | CellResult) -> dict[str, str]:
    """Return what a cell used and cost, and what limited it, by heading."""
    requests = (f"{n:,} {name.replace('_', '-')}" for name, n in (cell.requests or {}).items())
    said = {
        "tokens": cell.usage and in_and_out(cell.usage),
        "judges' tokens": cell.judge_usage and in_and_out(cell.judge_usage),
        "requests": ", ".join(requests),
        "cost": cost(cell),
        "limited by": cell.limited_by,
    }
    return {name: text for name, text in said.items() if text}


def in_and_out(usage: Mapping[str, int]) -> str:
    """Describe token counts, as in "120 in (100 cached), 14 out"."""

    def side(name: str, label: str, among: str) -> str:
        some = f" ({usage[among]:,} {among})" if usage.get(among) else ""
        return f"{usage.get(name, 0):,} {label}{some}"

    sides = side("prompt", "in", "cached"), side("completion", "out", "reasoning")
    return ", ".join(sides) if usage.get("prompt") or usage.get("completion") else ""


def cost(cell: CellScore | CellResult) -> str | None:
    """Format a cell's cost, or say how much of it is known. It is `None` if nothing is."""
    if cell.known_cost is None:
        return None
    if not cell.unpriced:
        return dollars(cell.known_cost)
    unknown = counted(cell.unpriced, "episode")
    return f"not known for {unknown}; the others cost {dollars(cell.known_cost)}"


def dollars(amount: float) -> str:
    """Format dollars to the cent, or to three digits if that shows more."""
    places = 2 - math.floor(math.log10(amount)) if 0 < amount < 1 else 2
    return f"${amount:,.{places}f}"


def spent_beyond(shown: float, spent: float) -> str | None:
    """Return a sentence on what was `spent`, if that is more than the episodes' cost shows."""
    if spent <= shown + 1e-9:
        return None
    return (
        f"In all, {dollars(spent)} counts as spent. That includes episodes that are "
        "half-played, or were dropped or replaced, and the priced part of any whose cost is not "
        "known."
    )


def rule(score: Any) -> str:
    """Name a cell's `score` setting, which is a dict for a function or a judge."""
    if isinstance(score, dict) and GROUP_SCORE in score:
        return f"{rule(score[GROUP_SCORE])}, within each group"
    if isinstance(score, dict):
        return compact(score.get("function") or score.get("judge") or score)
    return "the sum of the steps' rewards" if score == "sum" else compact(score)


def rules(cells: Iterable[CellScore]) -> str:
    return " or ".join(dict.fromkeys(rule(cell.score) for cell in cells))


def starts(cell: CellScore | CellResult) -> str:
    return "not known" if cell.distinct_starts is None else f"{cell.distinct_starts:,}"


def percent(share: float | None) -> str:
    """Format a share, which is never rounded to 0% or to 100%."""
    if share is None:
        return NOTHING
    return f"{min(max(share, 0.001), 0.999) if 0 < share < 1 else share:.1%}"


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


def listed_counts(counts: Mapping[str, int]) -> str:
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
    """Return the `most` largest values of k, without 1, since pass@1 is the success rate."""
    return sorted({k for cell in cells for k in cell.pass_at} - {1})[-most:]


def point_range(point: Point) -> str:
    """Format the versions or the groups that a point of a curve covers."""
    return f"{point.first:,}" + f" to {point.last:,}" * (point.last > point.first)


def curve_name(curve: Curve, report: Scores) -> str:
    several = len({each.directory for each in report.curves}) > 1
    return curve.env + f" ({curve.directory})" * several
