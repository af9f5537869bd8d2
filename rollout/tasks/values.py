"""Converts one task to JSON, or names the column that cannot be converted."""

import datetime
import math
from collections import Counter
from collections.abc import Collection, Generator, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any, TypeAlias
from uuid import UUID

from pydantic_core import from_json, to_jsonable_python

from rollout_transports.errors import UsageError
from rollout_transports.json_values import strict_fallback
from rollout_transports.messages import encode

Rows: TypeAlias = Generator[tuple[str, Any], None, None]
"""What a reader yields: the place of each task, such as "line 3", and the task."""

_NOT_JSON = (TypeError, ValueError, RecursionError)


class TableRow(dict[str, Any]):
    """A task from a table. Every row has every column, so `None` and NaN mean an empty cell."""


def encode_or_explain(value: Mapping[str, Any], where: str) -> bytes:
    """Return the value as JSON. Raises a `UsageError` that names `where` if it cannot be."""
    try:
        return _encode(dict(value))
    except _NOT_JSON as error:
        raise UsageError(
            f"{where} cannot be sent ({error}); use plain JSON values, nested under 200 deep"
        ) from None


def encode_task(task: Mapping[str, Any], where: str, meta: Collection[str]) -> bytes:
    """Return the task as JSON, without empty cells or `meta` cells that cannot be JSON."""
    in_table = isinstance(task, TableRow)
    if not in_table:
        with suppress(*_NOT_JSON):
            return _encode(dict(task))
    cells = {}
    for column, value in task.items():
        try:
            cell = _to_json_value(value, nan_is_empty=in_table or column in meta)
            if isinstance(cell, dict | list | float):
                _encode({column: cell})
        except _NOT_JSON as error:
            if column in meta:
                continue
            raise UsageError(
                f"{where}, column {column!r} cannot be sent ({error}); use plain JSON values, "
                "nested under 200 deep, or keep the column from the env with --meta (meta=)"
            ) from None
        if cell is not None or (value is None and not in_table):
            cells[column] = cell
    return encode_or_explain(cells, where)


def _encode(value: dict[str, Any]) -> bytes:
    encoded = encode(value)
    from_json(encoded)  # raises for what could not be read back, such as deep nesting
    return encoded


def _to_json_value(value: Any, nan_is_empty: bool) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return None if nan_is_empty and math.isnan(value) else value
    if isinstance(value, Mapping):
        return {key: _to_json_value(item, nan_is_empty) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item, nan_is_empty) for item in value]
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' own empty cells
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta | UUID):
        return to_jsonable_python(value)
    if isinstance(value, Decimal):
        if value.as_tuple().exponent == 0:
            return int(value)
        loses_digits = value.is_finite() and Decimal(str(float(value))) != value
        return str(value) if loses_digits else _to_json_value(float(value), nan_is_empty)
    if (dtype := str(getattr(value, "dtype", ""))).endswith("64[ns]"):
        value = value.astype(dtype.replace("[ns]", "[us]"))  # or NumPy gives a bare number
    converted = strict_fallback(value)
    return converted if hasattr(value, "model_dump") else _to_json_value(converted, nan_is_empty)


def require_unique_names(names: list[str], where: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"{where} has two columns named {repeated[0]!r}; rename one")
