"""Reads an action's JSON schema, which may be a union of models."""

from collections.abc import Mapping
from typing import Any, TypeAlias

Schema: TypeAlias = dict[str, Any]


def members_of(action: Schema) -> list[Schema]:
    """Return the models of a union, or else the one model, as parts of `action` and not copies."""
    members, seen = [], set()
    pending: list[Any] = [action]
    while pending:
        part = pending.pop(0)
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen.add(id(part))
        match part:
            case {"properties": dict(fields)} if fields:
                members.append(part)
            case {"$ref": str(reference)}:
                pending.insert(0, _resolve(reference, action))
            case {"oneOf": list(choices)} | {"anyOf": list(choices)}:
                pending[:0] = choices
            case {"properties": dict()}:
                members.append(part)
    return members


def variants_of(action: Schema) -> dict[str, Schema]:
    """Return each model as a schema of its own, named by its discriminator or else its title."""
    variants: dict[str, Schema] = {}
    for number, member in enumerate(members_of(action), 1):
        names = [*constants_of(member).values(), member.get("title")]
        free = (each for each in names if each and isinstance(each, str) and each not in variants)
        variants[next(free, f"action_{number}")] = inlined(member, action)
    return variants


def constants_of(model: Schema) -> dict[str, Any]:
    """Return the fields that have one possible value, such as a union's discriminator."""
    fields = model["properties"].items()
    return {name: f["const"] for name, f in fields if isinstance(f, dict) and "const" in f}


def inlined(schema: Schema, root: Schema) -> Schema:
    """Write out each `$ref` into `root`, since many chat templates do not show `$defs`."""

    def expand(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(expand, part))
        if not isinstance(part, dict):
            return part
        rest = {key: expand(each) for key, each in part.items() if key != "$defs"}
        if target := _resolve(part.get("$ref"), root):
            del rest["$ref"]
            return expand(target) | rest
        return rest

    try:
        return dict(expand(schema))
    except RecursionError:  # the schema refers to itself
        return {**schema, "$defs": root.get("$defs", {})}


def _resolve(reference: Any, root: Mapping[str, Any]) -> Schema | None:
    definitions = root.get("$defs")
    if not (isinstance(reference, str) and isinstance(definitions, dict)):
        return None
    found = definitions.get(reference.rpartition("/")[2])
    return found if isinstance(found, dict) else None
