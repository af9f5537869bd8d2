"""The fields and URLs that are named like a score."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from rollout_transports.connector import Connector

from .server import fetch

_SCORE = re.compile(r"_(scores?|rewards?|returns|grade|accuracy|(episode|total)_return|pass_rate)_")
_LIMIT = re.compile(r"_(max|maximum|min|minimum|possible|threshold|target|weights?)_")
_ROUTE = re.compile(
    r"(/[\w{}-]+)*/((get|final|episode)[_-])?(grad(e|er|ing)|scores?|evaluate)(/\{\w+\})?/?"
)
_ONLY_GRADES = re.compile(r"(/api|/env|/v\d+)*/(grade|grader|score)/?")
_LONGEST_LIST = 4  # a score for each player; a longer list is a history or an array
_MOST_FIELDS = 2000
_MOST_ROUTES = 4
_MOST_IN_REPLY = 3


def score_fields(value: dict[str, Any]) -> dict[str, float]:
    """The numbers that are named like a score, by dotted path."""
    return {
        path: number
        for path, number in islice(_numbers(value, ()), _MOST_FIELDS)
        if _SCORE.search(words := words_of(path)) and not _LIMIT.search(words)
    }


def words_of(path: str) -> str:
    """`info.finalScore` is `_info_final_score_`."""
    return "_" + re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", path).lower() + "_"


async def score_urls(connector: Connector) -> dict[str, float | None]:
    """A GET may do anything, so a route is only named unless its name is plainly a grader's."""
    match await fetch(connector, "/openapi.json"):
        case {"paths": dict(paths)}:
            routes = [
                path
                for path, methods in paths.items()
                if len(path) < 100 and _ROUTE.fullmatch(path)
                if isinstance(methods, dict) and "get" in methods
            ]
        case _:
            return {}
    found: dict[str, float | None] = {}
    for route in sorted(routes, key=len)[:_MOST_ROUTES]:
        reply = await fetch(connector, route) if _ONLY_GRADES.fullmatch(route) else None
        fields = {}
        if isinstance(reply, dict):
            fields = score_fields(reply) or dict(islice(_numbers(reply, ()), _MOST_IN_REPLY))
        for path, value in islice(fields.items(), _MOST_IN_REPLY):
            found[f"{route}#{path}"] = value
        if not fields:
            found[route] = None
    return found


def _numbers(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, item in value.items():
            if key and "." not in key:  # no path can name those keys
                yield from _numbers(item, (*path, key))
    elif isinstance(value, list) and len(value) <= _LONGEST_LIST:
        for index, item in enumerate(value):
            yield from _numbers(item, (*path, str(index)))
    elif type(value) in (int, float) and abs(value) < 1e300:  # which NaN is not
        yield ".".join(path), value
