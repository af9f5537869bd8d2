"""The URLs that are named like a score."""

import re
from itertools import islice

from rollout_transports.connector import Connector

from ..episodes.score_fields import numbers_in, score_fields
from .server import fetch

_ROUTE = re.compile(
    r"(/[\w{}-]+)*/((get|final|episode)[_-])?(grad(e|er|ing)|scores?|evaluate)(/\{\w+\})?/?"
)
_ONLY_GRADES = re.compile(r"(/api|/env|/v\d+)*/(grade|grader|score)/?")
_MOST_ROUTES = 4
_MOST_IN_REPLY = 3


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
            fields = score_fields(reply) or dict(islice(numbers_in(reply, ()), _MOST_IN_REPLY))
        for path, value in islice(fields.items(), _MOST_IN_REPLY):
            found[f"{route}#{path}"] = value
        if not fields:
            found[route] = None
    return found
