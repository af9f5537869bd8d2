"""Builds a server's HTTP requests from the user's `Wire` and the server's OpenAPI document."""

import json
import re
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote, urlencode

from ..errors import UsageError, WrongWire
from ..messages import encode
from .openapi import Api, Parameter, Route
from .shape import Wire, nested, wire_hint

# A caution's key is its kind of doubt, followed by what it is about.
IGNORED_ARGUMENT = "ignored_argument"
UNKNOWN_FIELDS = f"{IGNORED_ARGUMENT} of the action"
_SESSIONS_WITHOUT_ID = ("stateless", "cookie")

_SESSION_NAME = re.compile(r"(session|env|episode|game)_?(id|token|key)|session|sid")
_USUAL_IDS = ("session_id", "env_id")
_TASK_NAME = re.compile(r"(task|scenario)(_?(id|name|type))?|difficulty")
_WRAPPERS = ("action", "data", "payload")
# How OpenEnv's own server describes its /step: since release 0.2, and in 0.1.
_STOCK_STEP = "Execute an action in the environment: "
_STOCK_STEP_0_1 = "Step endpoint - executes action and returns observation."


@dataclass(frozen=True)
class Request:
    """An HTTP request, with a path that is relative to the endpoint's address."""

    method: str
    path: str
    body: bytes | None = None
    query: str = ""
    headers: Mapping[str, str] | None = None


@dataclass(frozen=True)
class EpisodeKeys:
    """The values that tie a request to its episode: reset arguments, session id and cookies."""

    values: Mapping[str, Any]
    session: tuple[str, Any] | None = None
    cookies: dict[str, str] = field(default_factory=dict)


class Routes:
    """One server's reset, step and state routes, and where each value goes in their requests."""

    def __init__(self, wire: Wire, api: Api) -> None:
        self._wire, self._api = wire, api
        self.reset = self._route(wire.reset_route, "reset", "POST", "GET")
        self.step = self._route(wire.step_route, "step", "POST")
        stateless = wire.state_route == "none"
        self.state = None if stateless else self._route(wire.state_route, "state", "GET", "POST")
        self.is_stock = self.step.description.startswith(_STOCK_STEP)
        """Whether it is openenv's own server since 0.2, which builds an env for each request."""
        self._is_release_0_1 = self.step.description.endswith(_STOCK_STEP_0_1)
        self.session = self._find_session()
        self._close = self._find_close()
        self._action_fields = [
            each for each in self.step.parameters if self._belongs_to_action(each)
        ]
        self._wrapper = self._find_wrapper()
        self._key = wire.action_key or (self._wrapper.name if self._wrapper else "action")
        self._action_names = self._find_action_names()
        self.declares_action = bool(self._wrapper or self._action_fields) or self._is_release_0_1
        """Whether the server declares the shape of an action."""
        self.declares_reset = bool(self.reset.parameters) or self.reset.takes_any
        """Whether the server declares the arguments of a reset."""
        self.action = wire.action or (
            "bare" if self._action_fields and not (self._wrapper or wire.action_key) else "wrapped"
        )

    @property
    def has_session_ids(self) -> bool:
        """Whether each reset surely gets its own env. A server may ignore an optional id."""
        if self._wire.session:
            name = self._wire.session.rpartition(".")[2]
            return name not in ("global", "stateless") and not is_task_field(name)
        return bool(self.session and (self.session.required or self.state_takes_session_id))

    @property
    def state_takes_session_id(self) -> bool:
        names = map(_snake_case, self.state.names()) if self.state else ()
        return self.session is not None and _snake_case(self.session.name) in list(names)

    @property
    def id_names(self) -> list[str]:
        """The fields of a reply that may hold its session's id."""
        if self.session:
            return [self.session.name, _snake_case(self.session.name)]
        return [] if self.declares_action or self._wire.session else list(_USUAL_IDS)

    @property
    def wire(self) -> dict[str, str]:
        """The way that requests are written, as settings of a `Wire`."""
        shape: dict[str, str] = {"action": self.action}
        if self.action == "wrapped" and self._key != "action":
            shape["action_key"] = self._key
        for word, route in {"reset": self.reset, "step": self.step}.items():
            if (route.method, route.path) != ("POST", f"/{word}"):
                shape[f"{word}_route"] = f"{route.method} {route.path}"
        return shape

    def action_schema(self) -> dict[str, Any] | None:
        """Return the JSON schema of an action, or `None` if the server declares no fields."""
        if not self._action_names:
            return None
        if self._wrapper:
            return self._api.standalone(self._wrapper.schema)
        if self.step.body and len(self._api.variants(self.step.body)) > 1:
            return self._api.standalone(self.step.body)
        schema = {
            "type": "object",
            "properties": {each.name: each.schema for each in self._action_fields},
            "required": [each.name for each in self._action_fields if each.required],
        }
        return self._api.standalone(schema)

    def reset_request(self, task: dict[str, Any]) -> tuple[Request, EpisodeKeys]:
        """Build a reset. The keys returned hold a new session id if the client must choose one."""
        route, values, session = self.reset, dict(task), None
        if self.session and (taken := self._reset_id_parameter()):
            session = self.session.name, values.setdefault(taken, str(uuid.uuid4()))
        elif self.session and self.session.name in task:
            session = self.session.name, task[self.session.name]
        if "seed" not in route.names() and self._forbids_extras():
            values.pop("seed", None)  # we add one to every task, and the server would refuse it
        if self._wire.reset:
            route = _keep_parameters_in(route, "path", "header")
        place = "query" if self._wire.reset == "query" else "body"
        return _build_request(route, values, place), EpisodeKeys(task, session)

    def episode_keys(self, proposed: EpisodeKeys, sources: list[Mapping[str, Any]]) -> EpisodeKeys:
        """Complete the `proposed` keys with the ids in `sources`, the parts of a reset's reply."""
        given = {
            _snake_case(k): v for each in reversed(sources) for k, v in each.items() if _is_id(v)
        }
        names = self.id_names
        if self.session and self.session.required and self.session.place != "body":
            names += filter(_SESSION_NAME.fullmatch, given)
        session = proposed.session
        name = next((each for each in names if _snake_case(each) in given), None)
        if name and not (session and is_task_field(name)):
            session = self.session.name if self.session else name, given[_snake_case(name)]
        needed = (
            each.name
            for each in self.step.parameters
            if each.required
            or (is_task_field(each.name) and (self._wrapper or each not in self._action_fields))
        )
        echoed = {name: given[_snake_case(name)] for name in needed if _snake_case(name) in given}
        return EpisodeKeys({**echoed, **proposed.values}, session)

    def step_request(self, body: bytes, keys: EpisodeKeys) -> Request:
        """Build the step for the JSON action in `body`."""
        route, action = self.step, json.loads(body)
        if self.action == "wrapped" and not self._is_wrapped(action):
            action = nested(self._key, action)
        if self.action == "query":
            route = _keep_parameters_in(route, "path", "header")
        repeated = {
            each.name: keys.values[each.name]
            for each in self.step.parameters
            if each.name in keys.values and self._is_repeated_in_step(each)
        }
        place = "query" if self.action == "query" else "body"
        return self._request_in_session(route, repeated | action, place, keys)

    def lookup(self, route: Route | str, keys: EpisodeKeys) -> Request:
        """Build a request that reads something about the episode, such as its state or grade."""
        if isinstance(route, str):
            path, _, query = route.partition("?")
            request = self.lookup(self._api.route("GET", path), keys)
            return replace(request, query="&".join(filter(None, [request.query, query])))
        values = {name: keys.values[name] for name in route.names() if name in keys.values}
        return self._request_in_session(route, values, "body", keys)

    def close_request(self, keys: EpisodeKeys) -> Request | None:
        return self.lookup(self._close, keys) if self._close and keys.session else None

    def require_task(self, keys: EpisodeKeys, action: bytes) -> None:
        """Raise `WrongWire` if the step has a task parameter that would not be sent."""
        given = next(filter(is_task_field, keys.values), None)
        for each in self.step.parameters if given and not self._wire.session else ():
            has_default = each not in self._action_fields or isinstance(
                each.schema.get("default"), str
            )
            is_sent = each.name in keys.values or each.name in json.loads(action)
            if is_task_field(each.name) and has_default and not is_sent:
                raise WrongWire(
                    f"the step takes {each.name}, so without it the server may play another task "
                    f"than the reset's {given}. Give it among the reset's arguments too, or say "
                    f"that it is not needed with {wire_hint('session', 'global')}"
                )

    def fits_declared_action(self, action: bytes) -> bool:
        """Return false if the server declares an action's fields and this one has none of them."""
        fields = json.loads(action)
        if self._wrapper and self._is_wrapped(fields):
            fields = fields[self._wrapper.name]
        return not (isinstance(fields, dict) and fields and self._action_names) or any(
            name in fields for name in self._action_names
        )

    def is_declared(self, kind: str) -> bool:
        route = {"reset": self.reset, "step": self.step}.get(kind, self.state)
        return route is not None and route.path in self._api.paths

    def list_action_fields(self) -> str:
        return ", ".join(self._action_names)[:300]

    def cautions(self, task: Mapping[str, Any], *, stateless: bool) -> Iterator[tuple[str, str]]:
        """Yield a key and a warning for each reset argument that the server may ignore."""
        for name in task:
            if why := self._why_ignored(name, stateless):
                yield f"{IGNORED_ARGUMENT} {name}", f"the reset's argument {name[:100]!r} {why}"

    def _why_ignored(self, name: str, stateless: bool) -> str | None:
        if stateless:
            return "never reaches the step, which runs in a new env; use the WebSocket transport"
        if self._is_release_0_1:
            return "is ignored by OpenEnv 0.1; upgrade the server, or leave it out"
        if self.is_stock or self.reset.takes_any or self._wire.reset:
            return None
        if name in self.reset.names() or name in self.step.names("query", "path", "header"):
            return None
        if self.declares_reset:
            return (
                f"is not one that the server takes, which are: {', '.join(self.reset.names()):.300}"
                ". Rename it, or keep it from the env with --meta (meta=)"
            )
        return (
            "may be ignored, since the server lists none. `rollout check` finds out; if it "
            f"arrives, state where with {wire_hint('reset', 'body', 'query')}"
        )

    def _route(self, given: str | None, word: str, *methods: str) -> Route:
        if given is None:
            return self._api.find(word, *methods) or Route(methods[0], f"/{word}")
        method, _, path = given.rpartition(" ")
        return self._api.route(method or methods[0], path)

    def _find_session(self) -> Parameter | None:
        declared = [each for each in self.step.parameters if each.place != "cookie"]
        if self._wire.session in _SESSIONS_WITHOUT_ID:
            return None
        if self._wire.session in (None, "global"):
            ids = [each for each in declared if _SESSION_NAME.fullmatch(_snake_case(each.name))]
            if not ids and "id" not in self.reset.names():  # a reset's `id` is the task's
                ids = [each for each in declared if (each.name, each.place) == ("id", "path")]
            ids = [each for each in ids if not (self._wire.session and each.place == "body")]
            return min(ids, key=lambda each: not each.required, default=None)
        place, _, name = self._wire.session.rpartition(".")
        known = (
            each for each in declared if _snake_case(each.name) == _snake_case(name) and not place
        )
        return next(known, Parameter(name, place or "body", True))

    def _find_close(self) -> Route | None:
        name = _snake_case(self.session.name) if self.session else ""
        routes = [self._api.find("close", "POST", "DELETE"), self._api.find("sessions?", "DELETE")]
        return next((r for r in routes if r and name in map(_snake_case, r.names())), None)

    def _reset_id_parameter(self) -> str | None:
        """Return the reset's id parameter if we must fill it in. All clients share a default."""
        assert self.session is not None
        if is_task_field(self.session.name):
            return None
        for each in self.reset.parameters:
            if _snake_case(each.name) == _snake_case(self.session.name):
                return each.name if each.required or each.schema.get("default") else None
        return None if self.declares_reset or self._api.is_whole else self.session.name

    def _forbids_extras(self) -> bool:
        variants = self._api.variants(self.reset.body or {})
        return all(each.get("additionalProperties") is False for each in variants)

    def _belongs_to_action(self, parameter: Parameter) -> bool:
        if self.session and _snake_case(parameter.name) == _snake_case(self.session.name):
            return False
        if parameter.place == "body":
            return True
        belongs_to_task = is_task_field(parameter.name) or parameter.name in self.reset.names()
        in_the_url = parameter.place in ("query", "path") and not self._has_a_body()
        return in_the_url and not belongs_to_task

    def _has_a_body(self) -> bool:
        """Return whether the step's body holds more than the session's id."""
        if self._api.paths and not self._api.is_whole:
            return True
        session = self.session.name if self.session else None
        return self.step.takes_any or any(name != session for name in self.step.names("body"))

    def _find_wrapper(self) -> Parameter | None:
        """Return the field of the step's body that holds the whole action, if there is one."""
        fields = [p for p in self._action_fields if p.place == "body" and not is_task_field(p.name)]
        for each in fields if len(fields) == 1 else [p for p in fields if p.name == "action"]:
            variants = self._api.variants(each.schema)
            is_model = any(variant.get("properties") for variant in variants)
            is_free = any(_may_be_an_object(variant) for variant in variants)
            alone = not any(other.required for other in fields if other is not each)
            if alone and (is_model or (is_free and each.name in _WRAPPERS)):
                return each
        return None

    def _find_action_names(self) -> list[str]:
        if self._wrapper is None:
            return list(dict.fromkeys(each.name for each in self._action_fields))
        fields = (each.get("properties") for each in self._api.variants(self._wrapper.schema))
        return [name for each in fields if isinstance(each, dict) for name in each]

    def _is_wrapped(self, action: dict[str, Any]) -> bool:
        """Return whether the action is already a whole body, as an env's examples often show."""
        wrapper = self._wrapper
        if (
            wrapper is None
            or wrapper.name != self._key
            or self.is_stock
            or self._key in self._action_names
        ):
            return False
        undeclared = action.keys() - set(self.step.names())
        if wrapper.name not in action or (
            undeclared & set(self._action_names) if self._action_names else undeclared
        ):
            return False
        kinds = {str(each.get("type")) for each in self._api.variants(wrapper.schema)}
        return isinstance(action[wrapper.name], dict) or kinds != {"object"}

    def _is_repeated_in_step(self, parameter: Parameter) -> bool:
        """Return whether a step repeats this reset argument, and does not just share its name."""
        if parameter not in self._action_fields:
            return True
        needs_one = parameter.required or parameter.schema.get("default") is not None
        return is_task_field(parameter.name) and bool(needs_one or self._wrapper)

    def _request_in_session(
        self, route: Route, values: dict[str, Any], place: str, keys: EpisodeKeys
    ) -> Request:
        """Build a request that carries the episode's session id and cookies."""
        if keys.session:
            name, value = keys.session
            declared = [each for each in route.names() if _snake_case(each) == _snake_case(name)]
            if not declared and self.session and self.session.place in ("query", "header"):
                route = replace(route, parameters=(*route.parameters, self.session))
            session_values = dict.fromkeys(declared or [name], value)
            values = session_values | values if is_task_field(name) else values | session_values
        cookies = "; ".join(f"{name}={value}" for name, value in keys.cookies.items())
        return _build_request(route, values, place, cookies)


def is_task_field(name: str) -> bool:
    """Return whether a parameter is named like one that selects a task, such as `task_id`."""
    return bool(_TASK_NAME.fullmatch(name))


def _build_request(
    route: Route, values: dict[str, Any], default: str, cookies: str = ""
) -> Request:
    """Build a request with each value where the route declares it, or else in `default`."""
    places: dict[str, dict[str, Any]] = {"path": {}, "query": {}, "header": {}, "body": {}}
    has_body = route.method not in ("GET", "DELETE")
    for name, value in values.items():
        declared = {each.place for each in route.parameters if each.name == name} & places.keys()
        if has_body and route.takes_any and declared == {"query"}:
            declared.add("body")
        for place in declared or [default if has_body else "query"]:
            places[place][name] = value
    for name in set(route.names("path")) - places["path"].keys():
        raise WrongWire(
            f"{route.path} needs a value for {name}; give it among the reset's arguments"
        )
    path = re.sub(r"\{(\w+)\}", lambda match: _path_segment(places["path"][match[1]]), route.path)
    pairs = [
        (name, _text(each))
        for name, value in places["query"].items()
        for each in (value if isinstance(value, list) else [value])
        if each is not None
    ]
    headers = {name: _text(value) for name, value in places["header"].items()}
    headers |= {"Cookie": cookies} if cookies else {}
    if not all(each.isascii() and each.isprintable() for each in headers.values()):
        raise WrongWire("a value that goes in a header is not plain ASCII; check the id and task")
    body = encode(places["body"]) if has_body else None
    return Request(route.method, path, body, urlencode(pairs, errors="replace"), headers)


def _keep_parameters_in(route: Route, *places: str) -> Route:
    return replace(route, parameters=tuple(p for p in route.parameters if p.place in places))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _path_segment(value: Any) -> str:
    if not (text := _text(value)).strip("."):
        raise UsageError(f"{text!r} cannot be part of a path; give another value")
    return quote(text, safe="", errors="replace")


def _snake_case(name: str) -> str:
    """Normalise a name, so that `X-Session-Id` and `sessionId` both become `session_id`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name[:100]).lower().removeprefix("x_")


def _is_id(value: Any) -> bool:
    return type(value) is int or (type(value) is str and 0 < len(value) <= 1000)


def _may_be_an_object(schema: dict[str, Any]) -> bool:
    return schema.get("type", "object") == "object" and not schema.keys() & {"enum", "const"}
