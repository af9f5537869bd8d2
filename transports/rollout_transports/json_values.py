"""Converts Python objects to plain JSON values: dicts, lists, strings, numbers and `None`."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pydantic_core import to_jsonable_python

_MAX_RETRY_DEPTH = 5


def to_json_value(
    value: Any,
    *,
    attributes: bool = False,
    keep_nan: bool = False,
    on_nan: Callable[[str], None] | None = None,
) -> Any:
    """Return a copy of `value` that is plain JSON, whatever the value holds.

    Pydantic models and dataclasses become dicts, arrays become lists, and bytes become base64. NaN
    and the infinities become strings. Anything else becomes its type's name, such as "<Socket>".

    Args:
        value: The object to convert.
        attributes: Convert any other object to a dict of its attributes. Leave it off for data
            that is stored or printed, since an arbitrary object may hold a secret.
        keep_nan: Leave NaN and the infinities as floats, for a user's code that compares them.
        on_nan: Called with each of those that becomes a string.
    """

    def as_text(word: str) -> str:
        if on_nan:
            on_nan(word)
        return word

    return _convert(value, attributes, float if keep_nan else as_text, _MAX_RETRY_DEPTH)


def strict_fallback(value: Any) -> Any:
    """Convert a pydantic model or an array for an encoder, and raise `TypeError` for the rest."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "tolist"):  # NumPy and torch
        return value.tolist()
    raise TypeError(f"{type(value).__name__} is not JSON")


def lenient_fallback(value: Any, attributes: bool = True) -> Any:
    """Convert an object that pydantic's encoder does not know, as `to_json_value` does."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    return vars(value) if attributes and hasattr(value, "__dict__") else _type_name(value)


def _convert(value: Any, attributes: bool, non_finite: Callable[[str], Any], depth: int) -> Any:
    def default(item: Any) -> Any:
        if hasattr(item, "tolist"):  # pydantic would walk a large array once more
            return item.tolist()
        fallback = partial(lenient_fallback, attributes=attributes)
        return to_jsonable_python(item, bytes_mode="base64", fallback=fallback)

    try:
        return json.loads(json.dumps(value, default=default), parse_constant=non_finite)
    except MemoryError:
        raise
    except Exception:  # convert the items one by one, so that only the bad one is replaced
        inner = partial(_convert, attributes=attributes, non_finite=non_finite, depth=depth - 1)
        if depth and isinstance(value, dict):
            return {str(key): inner(item) for key, item in value.items()}
        if depth and isinstance(value, list):
            return list(map(inner, value))
        return _type_name(value)


def _type_name(value: Any) -> str:
    return f"<{type(value).__name__}>"
