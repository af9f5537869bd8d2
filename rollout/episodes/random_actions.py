"""Random actions that are drawn from a JSON schema's choices and bounds."""

import math
import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

Draw: TypeAlias = Callable[[random.Random], Any]

_MAX_DEPTH = 8  # a schema can refer to itself
_MAX_ITEMS = 1000


class Unbounded(Exception):
    """The schema gives a field neither choices nor bounds, and a guess would distort scores."""


def action_sampler(schema: Mapping[str, Any]) -> Draw:
    """Return a function that draws one action. An unbounded optional field keeps its default."""
    return _field_sampler(schema, schema, "the action", _MAX_DEPTH)


def _field_sampler(field: Any, root: Mapping[str, Any], name: str, depth: int) -> Draw:
    def inner(part: Any, name: str = name) -> Draw:
        return _field_sampler(part, root, name, depth - 1)

    match field if depth else None:
        case {"$ref": str(reference)}:
            return inner(root.get("$defs", {}).get(reference.rpartition("/")[2]))
        case {"const": value}:
            return lambda rng: value
        case {"enum": [_, *_] as values}:
            return lambda rng: rng.choice(values)
        case {"type": "boolean"}:
            return inner({"enum": [False, True]})
        case {"anyOf": list(choices)} | {"oneOf": list(choices)} | {"allOf": [_] as choices}:
            if kinds := [inner(each) for each in choices if each != {"type": "null"}]:
                return lambda rng: rng.choice(kinds)(rng)
        case {"type": "integer" | "number"} if bounds := _bounds(field):
            whole = field["type"] == "integer"
            return lambda rng: rng.randint(*bounds) if whole else rng.uniform(*bounds)
        case {"items": items, "maxItems": int(most)} if most <= _MAX_ITEMS:
            item, least = inner(items), field.get("minItems", 0)
            return lambda rng: [item(rng) for _ in range(rng.randint(least, most))]
        case {"properties": dict(fields)} if fields:
            drawn = {key: inner(fields.get(key), key) for key in field.get("required", ())}
            for key in sorted(fields.keys() - drawn.keys()):
                with suppress(Unbounded):
                    drawn[key] = inner(fields[key], key)
            if any("const" not in fields[key] for key in drawn) or len(drawn) == len(fields):
                return lambda rng: {key: each(rng) for key, each in drawn.items()}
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
