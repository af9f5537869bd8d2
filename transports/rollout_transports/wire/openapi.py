"""What a server's `/openapi.json` says of its routes. Any part of it may be missing or odd."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

ROUTES_ONLY = "x-routes-only"
"""Marks a document that lists paths and methods, and not what they take."""
_PLAIN_PATH = re.compile(r"(/[\w{}-][\w{}.-]*)+/?", re.ASCII)
_COMPONENTS = "#/components/schemas/"
_DEEPEST = 4  # references and unions within each other
_MOST_VARIANTS = 200
_MOST_PARAMETERS = 1000


@dataclass(frozen=True)
class Parameter:
    name: str
    place: str
    """`path`, `query`, `header`, `cookie`, or `body` for a field at the top of the body."""
    required: bool = False
    schema: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    parameters: tuple[Parameter, ...] = ()
    body: dict[str, Any] | None = None
    """Its schema, if the route declares one."""
    takes_any: bool = False
    """Whether the body is declared to take keys that it does not name."""
    about: str = ""

    def names(self, *places: str) -> list[str]:
        named = (each.name for each in self.parameters if not places or each.place in places)
        return list(dict.fromkeys(named))


class Api:
    """`prefix` is the part of each path that the endpoint's address already has."""

    def __init__(self, document: Any = None, prefix: str = "") -> None:
        self._schemas = _dict(_dict(_dict(document).get("components")).get("schemas"))
        self.paths = {
            path.removeprefix(prefix): _dict(methods)
            for path, methods in _dict(_dict(document).get("paths")).items()
            if path.startswith(f"{prefix}/") and len(path) < 200 and _PLAIN_PATH.fullmatch(path)
        }
        self.is_whole = bool(self.paths) and ROUTES_ONLY not in document

    def find(self, word: str, *methods: str) -> Route | None:
        """The route that is called `word`: at the root, or else the only one that is."""
        near = re.compile(rf".*/{word}(/\{{\w+\}})*/?")
        for method in methods:
            paths = [path for path, has in self.paths.items() if method.lower() in has]
            exact = [path for path in paths if path.rstrip("/") == f"/{word}"]
            like = [path for path in paths if near.fullmatch(path)]
            if exact or len(like) == 1:
                return self.route(method, (exact or like)[0])
        return None

    def route(self, method: str, path: str) -> Route:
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
            ][: max(_MOST_PARAMETERS - len(parameters), 0)]
        takes_any = any(
            "properties" not in each or each.get("additionalProperties") for each in variants
        )
        about = f"{operation.get('summary')}: {operation.get('description')}"
        return Route(method, path, tuple(parameters[:_MOST_PARAMETERS]), body, takes_any, about)

    def variants(self, schema: dict[str, Any]) -> list[dict[str, Any]]:
        """What a schema may be, through its references and unions, leaving out null."""
        found = [schema]
        for _ in range(_DEEPEST):
            found = [each for one in found for each in self._opened(one)][:_MOST_VARIANTS]
        return [each for each in found if each.get("type") != "null"]

    def standalone(self, schema: dict[str, Any]) -> dict[str, Any]:
        """The schema with all that it refers to under `$defs`, as pydantic writes one."""
        wanted: list[str] = []

        def moved(value: Any) -> Any:
            if isinstance(value, str) and value.startswith(_COMPONENTS):
                wanted.append(name := value.removeprefix(_COMPONENTS))
                return f"#/$defs/{name}"
            if isinstance(value, dict):
                return {key: moved(each) for key, each in value.items()}
            return [moved(each) for each in value] if isinstance(value, list) else value

        variants = self.variants(schema)
        whole, definitions = moved(variants[0] if len(variants) == 1 else schema), {}
        while wanted:
            if (name := wanted.pop()) not in definitions:
                definitions[name] = moved(_dict(self._schemas.get(name)))
        return {**whole, "$defs": definitions} if definitions else dict(whole)

    def _opened(self, schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
        match schema:
            case {"$ref": str(reference)}:
                yield _dict(self._schemas.get(reference.removeprefix(_COMPONENTS)))
            case {"anyOf": list(parts)} | {"oneOf": list(parts)} | {"allOf": [_] as parts}:
                yield from map(_dict, parts[:_MOST_VARIANTS])
            case _:
                yield schema


def _dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _schema_of(holder: Any) -> dict[str, Any]:
    return _dict(_dict(holder).get("schema"))
