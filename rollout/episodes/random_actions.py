"""Actions drawn from a JSON schema, where it says which values there are."""

import math
import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

Draw: TypeAlias = Callable[[random.Random], Any]

_DEEPEST = 8  # a schema can refer to itself
_MOST_ITEMS = 1000
_SMALL = 3
_WORDS = ("hello", "apple", "river")  # an env may run them, so none is a command that does harm


class Unbounded(Exception):
    """The schema does not say which values a field has. A made-up range would make up a score."""


def drawing(schema: Mapping[str, Any], *, lenient: bool = False) -> Draw:
    """A function that draws one action. An optional field that is unbounded keeps its default.

    If `lenient`, missing bounds are made up, which will do to probe an env but not to score it.
    """
    return _drawing(schema, schema, "the action", _DEEPEST, lenient)


def _drawing(field: Any, root: Mapping[str, Any], name: str, depth: int, lenient: bool) -> Draw:
    def inner(part: Any, name: str = name) -> Draw:
        return _drawing(part, root, name, depth - 1, lenient)

    if lenient and isinstance(field, Mapping):
        field = _narrowed(field)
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


def _narrowed(field: Mapping[str, Any]) -> Mapping[str, Any]:
    """A schema with choices or bounds, for a few modest values of this one."""
    match field:
        case {"const": _} | {"enum": _} | {"$ref": _}:
            return field
        case {"examples": [_, *_] as examples}:
            return {"enum": examples}
        case {"properties": dict(fields)} if fields:
            # Optional fields are often switches such as `force`, so as few as can be are set.
            names = list(field.get("required") or ())
            free = [key for key in fields if fields[key] is not True and "const" not in fields[key]]
            names = names or free[:1]
            wanted = {key: fields[key] for key in fields if key in names or key not in free}
            return {"properties": wanted, "required": names}
        case {"default": value} if value not in (None, "", [], {}):
            return {"const": value}
        case {"anyOf": _} | {"oneOf": _} | {"allOf": _} | {"type": "boolean"}:
            return field
        case {"type": "integer" | "number"}:
            if _bounds(field):
                return field
            low = _bounds({**field, "type": "integer", "maximum": 1e299})
            high = _bounds({**field, "type": "integer", "minimum": -1e299})
            start = max(low[0], 0) if low else min(high[1] - _SMALL, 0) if high else 0
            return {"type": "integer", "minimum": start, "maximum": start + _SMALL}
        case {"type": "array"}:
            count = field.get("minItems") or 1
            return {"items": field.get("items", {}), "minItems": count, "maxItems": count}
        case {"type": "object"}:
            return {"const": {}}
    least, most = min(field.get("minLength", 0), _MOST_ITEMS), field.get("maxLength")
    return {"enum": [word.ljust(least, "s")[:most] for word in _WORDS]}


def _bounds(field: Mapping[str, Any]) -> tuple[Any, Any] | None:
    low = field.get("minimum", field.get("exclusiveMinimum"))
    high = field.get("maximum", field.get("exclusiveMaximum"))
    if not all(type(each) in (int, float) and abs(each) < 1e300 for each in (low, high)):
        return None
    if field["type"] == "integer":
        low = math.ceil(low) if "minimum" in field else math.floor(low) + 1
        high = math.floor(high) if "maximum" in field else math.ceil(high) - 1
    return (low, high) if low <= high else None
