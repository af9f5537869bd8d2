"""Reads a server's routes from its `/openapi.json`, any part of which may be missing or invalid."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

ROUTES_ONLY = "x-routes-only"
"""A key that marks a document which lists paths and methods, but no parameters."""
_PLAIN_PATH = re.compile(r"(/[\w{}-][\w{}.-]*)+/?", re.ASCII)
_COMPONENTS = "#/components/schemas/"
_MAX_DEPTH = 4  # of nested references and unions
_MAX_VARIANTS = 200
_MAX_PARAMETERS = 1000


@dataclass(frozen=True)
class Parameter:
    """A value that a route accepts."""

    name: str
    place: str
    """One of `path`, `query`, `header`, `cookie`, or `body` for a top-level field of the body."""
    required: bool = False
    schema: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Route:
    """One method on one path, with the parameters that it declares."""

    method: str
    path: str
    parameters: tuple[Parameter, ...] = ()
    body: dict[str, Any] | None = None
    """The JSON schema of the request's body, if the route declares one."""
    takes_any: bool = False
    """Whether the body accepts keys that its schema does not list."""
    description: str = ""

    def names(self, *places: str) -> list[str]:
        """Return the names of the parameters in these `places`, or in all places."""
        named = (each.name for each in self.parameters if not places or each.place in places)
        return list(dict.fromkeys(named))


class Api:
    """A parsed OpenAPI document. `prefix` is the part of its paths that the endpoint's URL has."""

    def __init__(self, document: Any = None, prefix: str = "") -> None:
        self._schemas = _dict(_dict(_dict(document).get("components")).get("schemas"))
        self.paths = {
            path.removeprefix(prefix): _dict(methods)
            for path, methods in _dict(_dict(document).get("paths")).items()
            if path.startswith(f"{prefix}/") and len(path) < 200 and _PLAIN_PATH.fullmatch(path)
        }
        self.is_whole = bool(self.paths) and ROUTES_ONLY not in document
        """Whether the document describes the routes' parameters too."""

    def find(self, word: str, *methods: str) -> Route | None:
        """Return the route at `/word`, or else the only route whose path ends in `word`."""
        near = re.compile(rf".*/{word}(/\{{\w+\}})*/?")
        for method in methods:
            paths = [path for path, offered in self.paths.items() if method.lower() in offered]
            exact = [path for path in paths if path.rstrip("/") == f"/{word}"]
            like = [path for path in paths if near.fullmatch(path)]
            if exact or len(like) == 1:
                return self.route(method, (exact or like)[0])
        return None

    def route(self, method: str, path: str) -> Route:
        """Return the route at `path`. One that is not declared has only its path's parameters."""
        operation = _dict(self.paths.get(path, {}).get(method.lower()))
        listed = operation.get("parameters")
        parameters = [
            Parameter(each["name"], each["in"], each.get("required") is True, _schema_of(each))
            for each in map(_dict, listed if isinstance(listed, list) else ())
            if isinstance(each.get("name"), str) and each.get("in") in ("query", "header", "cookie")
            if each["in"] == "query" or re.fullmatch(r"[\w-]+", each["name"], re.ASCII)
        ]
        parameters += [Parameter(name, "path", True) for name in re.findall(r"\{(\w+)\}", path)]
        content = _dict(_dict(operation.get("requestBody")).get("content"))
        body = _schema_of(content["application/json"]) if "application/json" in content else None
        variants = [] if body is None else self.variants(body)
        for variant in variants:
            required = variant.get("required") if len(variants) == 1 else None
            needed = set(map(str, required)) if isinstance(required, list) else set()
            parameters += [
                Parameter(name, "body", name in needed, _dict(schema))
                for name, schema in _dict(variant.get("properties")).items()
            ][: max(_MAX_PARAMETERS - len(parameters), 0)]
        takes_any = any(
            "properties" not in each or each.get("additionalProperties") for each in variants
        )
        description = f"{operation.get('summary')}: {operation.get('description')}"
        return Route(
            method, path, tuple(parameters[:_MAX_PARAMETERS]), body, takes_any, description
        )

    def variants(self, schema: dict[str, Any]) -> list[dict[str, Any]]:
        """Return the alternatives of a schema, following references and unions, without null."""
        found = [schema]
        for _ in range(_MAX_DEPTH):
            found = [each for one in found for each in self._expand(one)][:_MAX_VARIANTS]
        return [each for each in found if each.get("type") != "null"]

    def standalone(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Return the schema with all that it refers to under `$defs`, as pydantic writes one."""
        wanted: list[str] = []

        def relink(value: Any) -> Any:
            if isinstance(value, str) and value.startswith(_COMPONENTS):
                wanted.append(name := value.removeprefix(_COMPONENTS))
                return f"#/$defs/{name}"
            if isinstance(value, dict):
                return {key: relink(each) for key, each in value.items()}
            return [relink(each) for each in value] if isinstance(value, list) else value

        variants = self.variants(schema)
        whole, definitions = relink(variants[0] if len(variants) == 1 else schema), {}
        while wanted:
            if (name := wanted.pop()) not in definitions:
                definitions[name] = relink(_dict(self._schemas.get(name)))
        return {**whole, "$defs": definitions} if definitions else dict(whole)

    def _expand(self, schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
        match schema:
            case {"$ref": str(reference)}:
                yield _dict(self._schemas.get(reference.removeprefix(_COMPONENTS)))
            case {"anyOf": list(parts)} | {"oneOf": list(parts)} | {"allOf": [_] as parts}:
                yield from map(_dict, parts[:_MAX_VARIANTS])
            case _:
                yield schema


def _dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _schema_of(holder: Any) -> dict[str, Any]:
    return _dict(_dict(holder).get("schema"))
