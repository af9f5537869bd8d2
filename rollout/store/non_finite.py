"""Tells a stored "NaN" or "Infinity" that was a number from one that was text."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from .format import Row

_WORDS = ("NaN", "Infinity", "-Infinity")


def marks_for(fields: Mapping[str, Any]) -> str | None:
    """Return `Row.non_finite` for a row's fields, in which such numbers are still floats."""
    marks = "".join(str(int(type(held[key]) is float)) for held, key in _places(fields))
    return marks if "1" in marks else None


def with_numbers(row: Row) -> Row:
    """Return a copy of the row in which each text that was a number is one again."""
    row = row.model_copy(deep=True)
    for (held, key), mark in zip(_places(vars(row)), row.non_finite or "", strict=False):
        held[key] = float(held[key]) if mark == "1" else held[key]
    return row


def _places(fields: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Yield the container and key of each such number or text, always in the same order."""
    pending: list[tuple[Any, Any]] = [
        (fields, name) for name in ("task", "meta", "readings", "first")
    ]
    for step in fields["steps"]:
        pending += [(step, key) for key in ("action", "observation", "metadata") if key in step]
    for held, key in pending:  # it grows, since a reply may be nested too deeply to recurse
        value = held[key]
        if isinstance(value, dict | list):
            pending += [(value, k) for k in (value if type(value) is dict else range(len(value)))]
        elif value in _WORDS or (type(value) is float and not math.isfinite(value)):
            yield held, key
