"""A whole load test's result, and how it is written as a CSV table and as an HTML page."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from operator import attrgetter
from os import PathLike
from pathlib import Path
from statistics import median
from typing import Any

from markupsafe import Markup

from ..pages import units
from ..pages.charts import line_chart
from ..pages.files import write_csv
from ..pages.html import render_page, save_page
from . import wording
from .results import Bottleneck, Capacity, LevelResult, Moment
from .thresholds import LATENCY_METRICS

_COLUMNS = [
    *("sessions", "rate", "transport", "action", "repetition", "seconds", "passed"),
    *("succeeded", "refused", "failed", "not_started", "own_refusals", "success_rate"),
    *("peak_sessions", "requests", "steps", "steps_per_second", "episodes_per_second"),
    *LATENCY_METRICS,
    *("generator.cpu", "generator.loop_lag.p95", "timeouts", "env_errors", "drops"),
]
_WIDE_RANGE = 30  # past this ratio between the ends, a linear axis crowds the small values


@dataclass(frozen=True, kw_only=True)
class LoadResult:
    """The result of `load`.

    Attributes:
        endpoints, settings: What was tested, and how.
        capacity: The most sessions that passed in every search, or `None` without a search.
        gave_way: What failed above the capacity: "refusals", "latency", "errors", "drops",
            "rate_limit" or "generator". `None` if nothing did.
        slots: If every search ended in refusals, the most sessions held when more were offered.
        searches: The result of the search for each action and transport.
        levels: A `LevelResult` for each level, in the order run.
        hosts, workers: How many hosts and processes the observations named, if any.
        passed, breaches: The verdict, and the thresholds that were missed.
        warnings: Reasons to doubt the figures, and why the test ended early.
        interrupted: Whether the test was cancelled before its end.
    """

    endpoints: list[str]
    settings: dict[str, Any]
    capacity: int | None
    gave_way: Bottleneck | None
    slots: int | None = None
    searches: list[Capacity]
    levels: list[LevelResult] = field(repr=False)
    hosts: int | None
    workers: int | None
    passed: bool
    breaches: list[str]
    warnings: list[str]
    interrupted: bool

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `rollout load --json` prints."""
        return asdict(self)

    def write_csv(self, path: str | PathLike[str]) -> None:
        """Write one row for each level to `path`. Raises `OSError` if it cannot."""
        statuses = sorted({key for level in self.levels for key in level.http_statuses})
        codes = sorted({key for level in self.levels for key in level.close_codes})
        header = [column.replace(".", "_") for column in _COLUMNS]
        header += [f"http_{each}" for each in statuses] + [f"close_{each}" for each in codes]
        header += [f"check_{name}_failed" for name in self.settings["checks"]]
        rows = (
            [
                *attrgetter(*_COLUMNS)(level),
                *(level.http_statuses.get(each, 0) for each in statuses),
                *(level.close_codes.get(each, 0) for each in codes),
                *(check.failed for check in level.checks),
            ]
            for level in self.levels
        )
        write_csv(Path(path), header, rows)

    def write_html(self, path: str | PathLike[str]) -> None:
        """Write one self-contained page to `path`. Raises `OSError` if it cannot."""
        workers: Counter[tuple[str | None, str | None]] = Counter()
        for worker in (each for level in self.levels for each in level.workers):
            workers[worker.host, worker.pid] += worker.episodes
        page = render_page(
            "rollout.loadtest",
            "load",
            result=self,
            levels=list(zip(wording.level_names(self.levels), self.levels, strict=True)),
            against_load=_charts_against_load(self),
            timelines=[_timeline_charts(level) for level in self.levels],
            shown=_first_shown(self.levels),
            failures=wording.failure_totals(self.levels),
            workers=workers.most_common(),
            wording=wording,
            duration=units.duration,
            percent=units.percent,
        )
        save_page(Path(path), page)


def _first_shown(levels: Sequence[LevelResult]) -> int:
    """Return the index of the lowest level that failed, or else of the last level."""
    failed = [index for index, level in enumerate(levels) if not level.passed]
    return min(failed, key=lambda index: _amount(levels[index]), default=len(levels) - 1)


def _amount(level: LevelResult) -> float:
    return level.rate or level.sessions or 0


def _charts_against_load(result: LoadResult) -> list[Markup]:
    levels = result.levels
    if not levels:
        return []
    loads = [_amount(level) for level in levels]
    names = wording.series_names(levels)

    def chart(title: str, figures: dict[str, str], label: Callable[[float], str]) -> Markup:
        values: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
        for name, level in zip(names, levels, strict=True):
            for figure, path in figures.items():
                if (value := attrgetter(path)(level)) is not None:
                    values[f"{name} {figure}".strip() or title][_amount(level)].append(value)
        return line_chart(
            {
                name: [(load, median(repeats)) for load, repeats in sorted(line.items())]
                for name, line in values.items()
            },
            title=title,
            x_title="arrivals a second" if levels[0].rate else "sessions",
            y_label=label,
            log_x=max(loads) > _WIDE_RANGE * min(loads),
            marks={f"capacity {result.capacity:,}": result.capacity} if result.capacity else {},
        )

    def latency(phase: str) -> Markup:
        shown = ("p95",) if any(names) else ("p50", "p95", "p99")
        title = f"{phase.capitalize()} latency{', p95' if any(names) else ''}"
        figures = {"" if any(names) else each: f"{phase}.{each}" for each in shown}
        return chart(title, figures, units.duration)

    return [
        chart("Episodes that succeeded", {"": "success_rate"}, lambda share: f"{share:.0%}"),
        chart("Steps a second", {"": "steps_per_second"}, lambda value: f"{value:,.6g}"),
        *map(latency, ("step", "episode", "connect", "reset")),
    ]


def _timeline_charts(level: LevelResult) -> list[Markup]:
    moments = [each for each in level.timeline if each.seconds > 0]

    def line(value: Callable[[Moment], float]) -> list[tuple[float, float]]:
        return [(each.start + each.seconds, value(each)) for each in moments]

    def per_second(count: str) -> list[tuple[float, float]]:
        return line(lambda moment: getattr(moment, count) / moment.seconds)

    outcomes = {each: per_second(each) for each in ("succeeded", "refused", "failed")}
    waits = {
        each: [point for point in line(attrgetter(each)) if point[1]]
        for each in ("median", "slowest")
    }
    return [
        line_chart({"steps": per_second("steps")}, title="Steps a second", x_title="seconds"),
        line_chart(outcomes, title="Episodes a second", x_title="seconds"),
        line_chart(waits, title="Wait for a reply", x_title="seconds", y_label=units.duration),
        line_chart({"open": line(attrgetter("open"))}, title="Open sessions", x_title="seconds"),
    ]
