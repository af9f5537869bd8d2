"""Methods made from JSON schemas, since trl reads a tool from its hints and its docstring."""

import functools
import inspect
import keyword
import operator
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal

_TYPES = {
    "string": str,
    "integer": int,
    "number": float,
    "boolean": bool,
    "array": list,
    "object": dict,
    "null": type(None),
}
_DEEPEST = 8  # a schema can refer to itself
_SECTIONS = re.compile(r"(Args|Returns|Raises|\(choices):")  # transformers would parse these


def tool_method(
    name: str,
    description: str | None,
    schema: Mapping[str, Any],
    call: Callable[[Any, dict[str, Any]], Awaitable[str]],
) -> Callable[..., Awaitable[str]]:
    """An async method that passes `self` and the schema's arguments to `call`."""
    fields = schema.get("properties", {})
    originals = {_identifier(field): field for field in fields}

    async def method(self: Any, /, **arguments: Any) -> str:
        return await call(self, {originals.get(key, key): arguments[key] for key in arguments})

    required, parameter = schema.get("required", ()), inspect.Parameter
    parameters = [
        parameter(
            key,
            parameter.KEYWORD_ONLY,
            default=parameter.empty if field in required else None,
            annotation=_hint(fields[field], schema, _DEEPEST),
        )
        for key, field in originals.items()
    ]
    lines = [f"    {key}: {_about(fields[field]) or key}" for key, field in originals.items()]
    reserved = name in ("reset", "get_reward") or name.startswith("_")
    method.__name__ = f"tool_{name}" if reserved else name
    method.__doc__ = "\n".join([_one_line(description) or name, "", "Args:" * bool(lines), *lines])
    method.__annotations__ = {each.name: each.annotation for each in parameters}
    signature = inspect.Signature([parameter("self", parameter.POSITIONAL_ONLY), *parameters])
    method.__signature__ = signature  # type: ignore[attr-defined]
    return method


def _identifier(field: str) -> str:
    name = re.sub(r"\W|^(?=\d)|^$", "_", field)
    return f"{name}_" if keyword.iskeyword(name) or name == "self" else name


def _about(field: Any) -> str:
    return _one_line(field.get("description") if isinstance(field, dict) else None)


def _one_line(text: str | None) -> str:
    return _SECTIONS.sub(r"\1 -", " ".join((text or "").split()))


def _hint(field: Any, root: Mapping[str, Any], depth: int) -> Any:
    def inner(part: Any) -> Any:
        return _hint(part, root, depth - 1)

    match field if depth else None:
        case {"$ref": str(reference)}:
            return inner(root.get("$defs", {}).get(reference.rpartition("/")[2]))
        case {"const": str() | int() as value}:
            return Literal[value]
        case {"enum": [_, *_] as values} if all(isinstance(each, str | int) for each in values):
            return Literal[tuple(values)]
        case {"anyOf": [_, *_] as choices} | {"oneOf": [_, *_] as choices}:
            return functools.reduce(operator.or_, map(inner, choices))
        case {"type": [_, *_] as kinds}:
            return inner({"anyOf": [{**field, "type": kind} for kind in kinds]})
        case {"type": "array", "items": dict(items)}:
            return list[inner(items)]  # type: ignore[misc]
        case {"type": str(kind)}:
            return _TYPES.get(kind, Any)
    return Any
