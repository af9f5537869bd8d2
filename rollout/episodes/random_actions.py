"""Actions drawn from a JSON schema, where it says which values there are."""

import math
import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

Draw: TypeAlias = Callable[[random.Random], Any]

_DEEPEST = 8  # a schema can refer to itself
_MOST_ITEMS = 1000


class Unbounded(Exception):
    """The schema does not say which values a field has. A made-up range would make up a score."""


def drawing(schema: Mapping[str, Any]) -> Draw:
    """A function that draws one action. An optional field that is unbounded keeps its default."""
    return _drawing(schema, schema, "the action", _DEEPEST)


def _drawing(field: Any, root: Mapping[str, Any], name: str, depth: int) -> Draw:
    def inner(part: Any, name: str = name) -> Draw:
        return _drawing(part, root, name, depth - 1)

    match field if depth else None:
        case {"$ref": str(reference)}:
            return inner(root.get("$defs", {}).get(reference.rpartition("/")[2]))
        case {"const": value}:
            return lambda draw: value
        case {"enum": [_, *_] as values}:
            return lambda draw: draw.choice(values)
        case {"type": "boolean"}:
            return inner({"enum": [False, True]})
        case {"anyOf": list(choices)} | {"oneOf": list(choices)} | {"allOf": [_] as choices}:
            if kinds := [inner(each) for each in choices if each != {"type": "null"}]:
                return lambda draw: draw.choice(kinds)(draw)
        case {"type": "integer" | "number"} if bounds := _bounds(field):
            whole = field["type"] == "integer"
            return lambda draw: draw.randint(*bounds) if whole else draw.uniform(*bounds)
        case {"items": items, "maxItems": int(most)} if most <= _MOST_ITEMS:
            item, least = inner(items), field.get("minItems", 0)
            return lambda draw: [item(draw) for _ in range(draw.randint(least, most))]
        case {"properties": dict(fields)} if fields:
            drawn = {key: inner(fields.get(key), key) for key in field.get("required", ())}
            for key in sorted(fields.keys() - drawn.keys()):
                with suppress(Unbounded):
                    drawn[key] = inner(fields[key], key)
            if any("const" not in fields[key] for key in drawn) or len(drawn) == len(fields):
                return lambda draw: {key: each(draw) for key, each in drawn.items()}
            name = next(key for key in fields if key not in drawn)
    raise Unbounded(name)


def _bounds(field: Mapping[str, Any]) -> tuple[Any, Any] | None:
    low = field.get("minimum", field.get("exclusiveMinimum"))
    high = field.get("maximum", field.get("exclusiveMaximum"))
    if not all(type(each) in (int, float) and abs(each) < 1e300 for each in (low, high)):
        return None
    if field["type"] == "integer":
        low = math.ceil(low) if "minimum" in field else math.floor(low) + 1
        high = math.floor(high) if "maximum" in field else math.ceil(high) - 1
    return (low, high) if low <= high else None
