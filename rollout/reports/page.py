"""A report as one HTML page."""

import os
import re
from collections.abc import Sequence

from markupsafe import Markup

from ..pages import charts
from ..pages.charts import Axis
from ..pages.html import render_page
from ..pages.units import counted
from . import wording
from .cell_statistics import StatisticsByLabel
from .results import CellScore, Scores

_BARS = 21
_LONG_PREFIX = 12
_MAX_CAUSES = 200


class _EnvSection:
    """One env's section of the page. Its cells share their axes, so they can be compared by eye."""

    def __init__(self, name: str, report: Scores, statistics: StatisticsByLabel) -> None:
        self.name = name
        self.cells = cells = [cell for cell in report.cells if cell.env == name]
        self.pairs = pairs = [pair for pair in report.comparisons if pair.env == name]
        rewards = {c.label: statistics[name, c.label].scored("reward") for c in cells if c.tasks}
        means = (end for c in cells if c.mean is not None for end in _error_bar(c) or [c.mean])
        differences = (end for pair in pairs for end in pair.interval or [pair.difference])
        self.mean_axis, self.difference_axis = Axis.over(means), Axis.over([0, *differences])
        self.reward_axis = Axis.over(end(each) for each in rewards.values() for end in (min, max))
        self.bars = {
            label: _histogram(each, statistics[name, label].scored("weight"), self.reward_axis)
            for label, each in rewards.items()
        }

    @property
    def tallest(self) -> float:
        return max(max(counts) / sum(counts) for counts in self.bars.values())


def report_page(
    report: Scores,
    statistics: StatisticsByLabel,
    data: tuple[int, str] | None = None,
    revision: int = 0,
) -> str:
    """Render the page. `data` holds the sampled transcripts of a page that works offline.

    Without `data`, the page polls the viewer for changes after `revision`.
    """
    cells = report.cells
    causes = [
        (amount, cell, kind, message)
        for cell, stats in zip(cells, statistics.values(), strict=True)
        for (kind, message), amount in stats.causes.items()
    ]
    causes.sort(key=lambda cause: -cause[0])
    labels = dict.fromkeys(cell.label for cell in cells)
    envs = dict.fromkeys(cell.env for cell in cells)
    return render_page(
        "rollout.reports",
        "report",
        report=report,
        envs=[_EnvSection(name, report, statistics) for name in envs],
        directories=list(dict.fromkeys(cell.directory for cell in cells)),
        series={label: index % 6 for index, label in enumerate(labels)},
        causes=causes[:_MAX_CAUSES],
        other_causes=sum(amount for amount, *_ in causes[_MAX_CAUSES:]),
        live=data is None,
        revision=revision,
        shown=data and data[0],
        data=data and Markup(data[1]),
        statistics=statistics,
        short=_short_labels(list(labels)),
        results=sorted({result for stats in statistics.values() for result in stats.results}),
        has_use=any(map(wording.use, cells)),
        curves=_curves(report),
        bar=_error_bar,
        charts=charts,
        say=wording,
        counted=counted,
    )


def _error_bar(cell: CellScore) -> tuple[float, float] | None:
    return cell.interval if cell.ok else cell.mean_range


def _short_labels(labels: list[str]) -> dict[str, str]:
    """Shorten the labels for a narrow menu, by dropping a long prefix that several share."""
    short = {}
    for label in labels:
        shared = (os.path.commonprefix([label, each]) for each in labels if each != label)
        start = re.sub(r"[^\W_]*[\W_]?[^\W_]*\Z", "", max(shared, key=len, default="")[:500])
        short[label] = f"…{label[len(start) :]}" if len(start) > _LONG_PREFIX else label
    return short if len(set(short.values())) == len(labels) else {each: each for each in labels}


def _curves(report: Scores) -> dict[tuple[str, str], dict[str, list[tuple[float, float]]]]:
    """Return the points of each curve by name, grouped by what the y and the x axis show."""
    lines: dict[tuple[str, str], dict[str, list[tuple[float, float]]]] = {}
    for curve in report.curves:
        points = [((each.first + each.last) / 2, each.mean) for each in curve.points]
        axes = curve.metric or "Reward", curve.over
        lines.setdefault(axes, {})[wording.curve_name(curve, report)] = points
    return lines


def _histogram(rewards: Sequence[float], weights: Sequence[float], axis: Axis) -> list[float]:
    counts: list[float] = [0] * _BARS
    for reward, weight in zip(rewards, weights, strict=True):
        counts[round(axis.at(reward) / 100 * (_BARS - 1))] += 1 if weight == 1 else weight
    return [round(each, 3) for each in counts]
