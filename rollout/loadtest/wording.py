"""The words for a result that the terminal and the page share."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..pages.units import counted, duration
from .results import Capacity, Failure, LevelResult

_GAVE_WAY = {
    "refusals": "the server refused sessions",
    "latency": "replies became too slow",
    "errors": "episodes ended in errors",
    "drops": "connections dropped",
    "rate_limit": "the server answered HTTP 429",
    "generator": "this machine could not open more sockets",
}


def load_name(sessions: int | None, rate: float | None) -> str:
    return f"{rate:,g}/s" if rate else counted(sessions or 0, "session")


def series_names(items: Sequence[LevelResult | Capacity]) -> list[str]:
    """Each one's transport and action, as far as they differ from the others'."""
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
    return failure.cause.replace("_", " ") + code


def failure_totals(levels: Sequence[LevelResult]) -> list[tuple[str, str, int, str]]:
    """The name, phase, count and an example of each kind of failure, the commonest first."""
    totals: dict[tuple[str, str], tuple[int, str]] = {}
    for failure in (each for level in levels for each in level.failures):
        key = failure_name(failure), failure.phase
        count, example = totals.get(key, (0, failure.example))
        totals[key] = count + failure.count, example
    return sorted(((*key, *total) for key, total in totals.items()), key=lambda row: -row[2])


def capacity_lines(searches: Sequence[Capacity], settings: Mapping[str, Any]) -> list[str]:
    lines = []
    for search, series in zip(searches, series_names(searches), strict=True):
        amount = f"{'' if search.exact else 'at least '}{counted(search.sessions, 'session')}"
        if search.gave_way:
            why = f"Above that, {_GAVE_WAY[search.gave_way]}."
        elif search.sessions == settings["max_sessions"]:
            why = "Nothing gave way up to the ceiling; --max-sessions raises it."
        else:
            why = "The search did not finish."
        lines.append(f"Capacity{f' ({series})' if series else ''}: {amount}. {why}")
    return lines


def settings_line(settings: Mapping[str, Any]) -> str:
    parts = [
        "one burst a level" if settings["burst"] else f"{duration(settings['duration'])} a level",
        settings["ramp"] and f"after a ramp of {duration(settings['ramp'])}",
        f"up to {counted(settings['steps'], 'step')} an episode",
        settings["think"] and f"{duration(settings['think'])} of think time",
    ]
    return ", ".join(filter(None, parts))
