"""Labels, sentences and table rows for a load test's result, on the terminal and the page."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..pages.units import counted, duration, percent
from .results import Capacity, Failure, LevelResult
from .thresholds import RATE_METRICS

_BOTTLENECKS = {
    "refusals": "the server refused sessions",
    "latency": "replies became too slow",
    "errors": "episodes ended in errors",
    "drops": "connections dropped",
    "rate_limit": "the server answered HTTP 429",
    "generator": "this machine could not generate more load",
}


def load_name(sessions: int | None, rate: float | None) -> str:
    return f"{rate:,g}/s" if rate else counted(sessions or 0, "session")


def series_names(items: Sequence[LevelResult | Capacity]) -> list[str]:
    """Label each item with its transport and action, leaving out what all of them share."""
    varied = [key for key in ("transport", "action") if len({getattr(i, key) for i in items}) > 1]
    return [", ".join(getattr(item, key) for key in varied) for item in items]


def level_names(levels: Sequence[LevelResult]) -> list[str]:
    repeated = any(level.repetition > 1 for level in levels)
    return [
        ", ".join(filter(None, [load_name(level.sessions, level.rate), series]))
        + (f" #{level.repetition}" if repeated else "")
        for level, series in zip(levels, series_names(levels), strict=True)
    ]


def failure_name(failure: Failure) -> str:
    if failure.cause == "http_status":
        return f"HTTP {failure.status}"
    code = f" {failure.code}" if failure.code else ""
    statuses = {"HTTP": failure.status, "quoting HTTP": failure.upstream_status}
    suffix = "".join(f", {label} {status}" for label, status in statuses.items() if status)
    return failure.cause.replace("_", " ") + code + suffix


def success_share(levels: Sequence[LevelResult]) -> str:
    succeeded, episodes = _succeeded_and_total(levels)
    return percent(succeeded / episodes if episodes else None)


def ungated_line(levels: Sequence[LevelResult], settings: Mapping[str, Any]) -> str | None:
    """Return a notice of failures that no threshold covers, and so the exit code hides."""
    succeeded, episodes = _succeeded_and_total(levels)
    is_gated = any(each.startswith(tuple(RATE_METRICS)) for each in settings["thresholds"])
    if succeeded == episodes or is_gated:
        return None
    return (
        f"{episodes - succeeded:,} of {counted(episodes, 'episode')} "
        f"({percent(1 - succeeded / episodes)}) did not succeed. "
        "To gate on that, add --threshold 'error_rate<1%'."
    )


def _succeeded_and_total(levels: Sequence[LevelResult]) -> tuple[int, int]:
    others = sum(level.refused + level.failed + level.not_started for level in levels)
    succeeded = sum(level.succeeded for level in levels)
    return succeeded, succeeded + others


def check_totals(levels: Sequence[LevelResult]) -> list[tuple[str, int, int, str]]:
    """Return each check's name, the episodes it saw, those it failed, and their share."""
    rows = []
    for counts in zip(*(level.checks for level in levels), strict=True):
        seen, failed = sum(each.episodes for each in counts), sum(each.failed for each in counts)
        rows.append((counts[0].name, seen, failed, percent(failed / seen if seen else None)))
    return rows


def failure_totals(levels: Sequence[LevelResult]) -> list[tuple[str, str, int, str]]:
    """Return the name, phase, count and an example of each kind of failure, commonest first."""
    totals: dict[tuple[str, str], tuple[int, str]] = {}
    for failure in (each for level in levels for each in level.failures):
        key = failure_name(failure), failure.phase
        count, example = totals.get(key, (0, failure.example))
        totals[key] = count + failure.count, example
    return sorted(((*key, *total) for key, total in totals.items()), key=lambda row: -row[2])


def capacity_lines(searches: Sequence[Capacity], settings: Mapping[str, Any]) -> list[str]:
    """Describe, for each search, the capacity and what failed above it."""
    lines = []
    for search, series in zip(searches, series_names(searches), strict=True):
        amount = f"{'' if search.exact else 'at least '}{counted(search.sessions, 'session')}"
        if search.gave_way:
            why = f"Above that, {_BOTTLENECKS[search.gave_way]}."
        elif search.sessions == settings["max_sessions"]:
            why = "Nothing gave way up to the ceiling; --max-sessions raises it."
        else:
            why = "The search did not finish."
        if search.slots and search.slots > search.sessions:
            why += (
                f" Offered more, it held {search.slots:,} at once, "
                "as when workers behind one port fill unevenly."
            )
        lines.append(f"Capacity{f' ({series})' if series else ''}: {amount}. {why}")
    return lines


def settings_line(settings: Mapping[str, Any]) -> str:
    least, most = settings["think"], settings["think_max"]
    think = duration(most) if least == most else f"{duration(least)} to {duration(most)}"
    parts = [
        "one burst a level" if settings["burst"] else f"{duration(settings['duration'])} a level",
        settings["ramp"] and f"after a ramp of {duration(settings['ramp'])}",
        f"up to {counted(settings['steps'], 'step')} an episode",
        most and f"{think} of think time",
        settings["tasks"] > 1 and f"{settings['tasks']:,} tasks in turn",
        settings["reuse_sockets"] and "sockets reused",
    ]
    return ", ".join(filter(None, parts))
