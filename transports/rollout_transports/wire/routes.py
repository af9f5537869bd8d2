"""A server's HTTP requests, from what the user states and what the server says."""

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
from .shape import Wire, how_to_state, nested

IGNORED_ARGUMENT = "ignored_argument"
UNKNOWN_FIELDS = f"{IGNORED_ARGUMENT} of the action"
"""The key of a caution is its kind of doubt, and then what it is about."""
_UNNAMED = ("stateless", "cookie")

_SESSION = re.compile(r"(session|env|episode|game)_?(id|token|key)|session|sid")
_USUAL_IDS = ("session_id", "env_id")
_TASK = re.compile(r"(task|scenario)(_?(id|name|type))?|difficulty")
_WRAPPERS = ("action", "data", "payload")
_STOCK = "Execute an action in the environment: "
_FIRST_RELEASE = "Step endpoint - executes action and returns observation."


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    body: bytes | None = None
    query: str = ""
    headers: Mapping[str, str] | None = None


@dataclass(frozen=True)
class Ticket:
    """What an episode's later requests repeat: its task's arguments, and its session's id."""

    values: Mapping[str, Any]
    session: tuple[str, Any] | None = None
    cookies: Mapping[str, str] = field(default_factory=dict)


class Routes:
    def __init__(self, wire: Wire, api: Api) -> None:
        self._wire, self._api = wire, api
        self.reset = self._route(wire.reset_route, "reset", "POST", "GET")
        self.step = self._route(wire.step_route, "step", "POST")
        stateless = wire.state_route == "none"
        self.state = None if stateless else self._route(wire.state_route, "state", "GET", "POST")
        self.is_stock = self.step.about.startswith(_STOCK)
        """Whether it is openenv's own server since 0.2, which builds an env for each request."""
        self._is_first_release = self.step.about.endswith(_FIRST_RELEASE)
        self.session = self._find_session()
        self._close = self._find_close()
        self._own = [each for each in self.step.parameters if self._is_the_actions(each)]
        self._wrapper = self._find_wrapper()
        self._key = wire.action_key or (self._wrapper.name if self._wrapper else "action")
        self._named = self._action_names()
        self.says_action = bool(self._wrapper or self._own) or self._is_first_release
        self.says_reset = bool(self.reset.parameters) or self.reset.takes_any
        self.action = wire.action or (
            "bare" if self._own and not (self._wrapper or wire.action_key) else "wrapped"
        )

    @property
    def names_sessions(self) -> bool:
        """Whether each reset surely makes an env of its own. An optional id may be ignored."""
        if self._wire.session:
            name = self._wire.session.rpartition(".")[2]
            return name not in ("global", "stateless") and not is_about_the_task(name)
        return bool(self.session and (self.session.required or self.state_names_the_session))

    @property
    def state_names_the_session(self) -> bool:
        names = map(_plain, self.state.names()) if self.state else ()
        return self.session is not None and _plain(self.session.name) in list(names)

    @property
    def id_names(self) -> list[str]:
        """The fields of a reply that may hold its session's id."""
        if self.session:
            return [self.session.name, _plain(self.session.name)]
        return [] if self.says_action or self._wire.session else list(_USUAL_IDS)

    @property
    def wire(self) -> dict[str, str]:
        """How requests are written, as the user would state it."""
        shape: dict[str, str] = {"action": self.action}
        if self.action == "wrapped" and self._key != "action":
            shape["action_key"] = self._key
        for word, route in {"reset": self.reset, "step": self.step}.items():
            if (route.method, route.path) != ("POST", f"/{word}"):
                shape[f"{word}_route"] = f"{route.method} {route.path}"
        return shape

    def action_schema(self) -> dict[str, Any] | None:
        if not self._named:
            return None
        if self._wrapper:
            return self._api.standalone(self._wrapper.schema)
        if self.step.body and len(self._api.variants(self.step.body)) > 1:
            return self._api.standalone(self.step.body)
        schema = {
            "type": "object",
            "properties": {each.name: each.schema for each in self._own},
            "required": [each.name for each in self._own if each.required],
        }
        return self._api.standalone(schema)

    def reset_request(self, task: dict[str, Any]) -> tuple[Request, Ticket]:
        """The ticket holds the id that we propose, if the reset takes one."""
        route, values, session = self.reset, dict(task), None
        if self.session and (taken := self._proposal()):
            session = self.session.name, values.setdefault(taken, str(uuid.uuid4()))
        elif self.session and self.session.name in task:
            session = self.session.name, task[self.session.name]
        if "seed" not in route.names() and self._forbids_extras():
            values.pop("seed", None)  # every job adds one
        if self._wire.reset:
            route = _only(route, "path", "header")
        place = "query" if self._wire.reset == "query" else "body"
        return _request(route, values, place), Ticket(task, session)

    def ticket(self, proposed: Ticket, sources: list[Mapping[str, Any]]) -> Ticket:
        """`sources` are the parts of the reset's reply that may hold an id."""
        given = {_plain(k): v for each in reversed(sources) for k, v in each.items() if _is_id(v)}
        names = self.id_names
        if self.session and self.session.required and self.session.place != "body":
            names += filter(_SESSION.fullmatch, given)
        session = proposed.session
        name = next((each for each in names if _plain(each) in given), None)
        if name and not (session and is_about_the_task(name)):
            session = self.session.name if self.session else name, given[_plain(name)]
        needed = (
            each.name
            for each in self.step.parameters
            if each.required
            or (is_about_the_task(each.name) and (self._wrapper or each not in self._own))
        )
        echoed = {name: given[_plain(name)] for name in needed if _plain(name) in given}
        return Ticket({**echoed, **proposed.values}, session)

    def step_request(self, body: bytes, ticket: Ticket) -> Request:
        route, action = self.step, json.loads(body)
        if self.action == "wrapped" and not self._is_wrapped(action):
            action = nested(self._key, action)
        if self.action == "query":
            route = _only(route, "path", "header")
        repeated = {
            each.name: ticket.values[each.name]
            for each in self.step.parameters
            if each.name in ticket.values and self._repeats(each)
        }
        place = "query" if self.action == "query" else "body"
        return self._signed(route, repeated | action, place, ticket)

    def lookup(self, route: Route | str, ticket: Ticket) -> Request:
        """A request about the episode, such as for its state or its grade."""
        if isinstance(route, str):
            path, _, query = route.partition("?")
            request = self.lookup(self._api.route("GET", path), ticket)
            return replace(request, query="&".join(filter(None, [request.query, query])))
        values = {name: ticket.values[name] for name in route.names() if name in ticket.values}
        return self._signed(route, values, "body", ticket)

    def close_request(self, ticket: Ticket) -> Request | None:
        return self.lookup(self._close, ticket) if self._close and ticket.session else None

    def require_task(self, ticket: Ticket, action: bytes) -> None:
        """Raise `WrongWire` if a step would leave out the task that it takes."""
        given = next(filter(is_about_the_task, ticket.values), None)
        for each in self.step.parameters if given and not self._wire.session else ():
            has_default = each not in self._own or isinstance(each.schema.get("default"), str)
            is_sent = each.name in ticket.values or each.name in json.loads(action)
            if is_about_the_task(each.name) and has_default and not is_sent:
                raise WrongWire(
                    f"the step takes {each.name}, so without it the server may play another task "
                    f"than the reset's {given}. Give it among the reset's arguments too, or say "
                    f"that it is not needed with {how_to_state('session', 'global')}"
                )

    def knows(self, action: bytes) -> bool:
        """Whether the server's schema has any of the action's fields, as far as it says."""
        fields = json.loads(action)
        if self._wrapper and self._is_wrapped(fields):
            fields = fields[self._wrapper.name]
        return not (isinstance(fields, dict) and fields and self._named) or any(
            name in fields for name in self._named
        )

    def is_declared(self, kind: str) -> bool:
        route = {"reset": self.reset, "step": self.step}.get(kind, self.state)
        return route is not None and route.path in self._api.paths

    def takes(self) -> str:
        return ", ".join(self._named)[:300]

    def cautions(self, task: Mapping[str, Any], *, stateless: bool) -> Iterator[tuple[str, str]]:
        """The doubts about an episode with these reset arguments, each with its key."""
        for name in task:
            if why := self._ignores(name, stateless):
                yield f"{IGNORED_ARGUMENT} {name}", f"the reset's argument {name[:100]!r} {why}"

    def _ignores(self, name: str, stateless: bool) -> str | None:
        if stateless:
            return "never reaches the step, which runs in a new env; use the WebSocket transport"
        if self._is_first_release:
            return "is ignored by OpenEnv 0.1; upgrade the server, or leave it out"
        if self.is_stock or self.reset.takes_any or self._wire.reset:
            return None
        if name in self.reset.names() or name in self.step.names("query", "path", "header"):
            return None
        if self.says_reset:
            return (
                f"is not one that the server takes, which are: {', '.join(self.reset.names()):.300}"
                ". Rename it, or keep it from the env with --meta (meta=)"
            )
        return (
            "may be ignored, since the server lists none. `rollout check` finds out; if it "
            f"arrives, state where with {how_to_state('reset', 'body', 'query')}"
        )

    def _route(self, given: str | None, word: str, *methods: str) -> Route:
        if given is None:
            return self._api.find(word, *methods) or Route(methods[0], f"/{word}")
        method, _, path = given.rpartition(" ")
        return self._api.route(method or methods[0], path)

    def _find_session(self) -> Parameter | None:
        declared = [each for each in self.step.parameters if each.place != "cookie"]
        if self._wire.session in _UNNAMED:
            return None
        if self._wire.session in (None, "global"):
            ids = [each for each in declared if _SESSION.fullmatch(_plain(each.name))]
            if not ids and "id" not in self.reset.names():  # which would make it the task's
                ids = [each for each in declared if (each.name, each.place) == ("id", "path")]
            ids = [each for each in ids if not (self._wire.session and each.place == "body")]
            return min(ids, key=lambda each: not each.required, default=None)
        place, _, name = self._wire.session.rpartition(".")
        known = (each for each in declared if _plain(each.name) == _plain(name) and not place)
        return next(known, Parameter(name, place or "body", True))

    def _find_close(self) -> Route | None:
        name = _plain(self.session.name) if self.session else ""
        routes = [self._api.find("close", "POST", "DELETE"), self._api.find("sessions?", "DELETE")]
        return next((r for r in routes if r and name in map(_plain, r.names())), None)

    def _proposal(self) -> str | None:
        """The reset's name for the id, if it must be given one. A default would be everybody's."""
        assert self.session is not None
        if is_about_the_task(self.session.name):
            return None
        for each in self.reset.parameters:
            if _plain(each.name) == _plain(self.session.name):
                return each.name if each.required or each.schema.get("default") else None
        return None if self.says_reset or self._api.is_whole else self.session.name

    def _forbids_extras(self) -> bool:
        variants = self._api.variants(self.reset.body or {})
        return all(each.get("additionalProperties") is False for each in variants)

    def _is_the_actions(self, parameter: Parameter) -> bool:
        if self.session and _plain(parameter.name) == _plain(self.session.name):
            return False
        if parameter.place == "body":
            return True
        is_the_tasks = is_about_the_task(parameter.name) or parameter.name in self.reset.names()
        in_the_url = parameter.place in ("query", "path") and not self._has_a_body()
        return in_the_url and not is_the_tasks

    def _has_a_body(self) -> bool:
        """Whether the step's body holds more than the session's id."""
        if self._api.paths and not self._api.is_whole:
            return True
        session = self.session.name if self.session else None
        return self.step.takes_any or any(name != session for name in self.step.names("body"))

    def _find_wrapper(self) -> Parameter | None:
        """The one field of the body that holds the whole action."""
        fields = [p for p in self._own if p.place == "body" and not is_about_the_task(p.name)]
        for each in fields if len(fields) == 1 else [p for p in fields if p.name == "action"]:
            variants = self._api.variants(each.schema)
            is_model = any(variant.get("properties") for variant in variants)
            is_free = any(_may_be_an_object(variant) for variant in variants)
            alone = not any(other.required for other in fields if other is not each)
            if alone and (is_model or (is_free and each.name in _WRAPPERS)):
                return each
        return None

    def _action_names(self) -> list[str]:
        if self._wrapper is None:
            return list(dict.fromkeys(each.name for each in self._own))
        fields = (each.get("properties") for each in self._api.variants(self._wrapper.schema))
        return [name for each in fields if isinstance(each, dict) for name in each]

    def _is_wrapped(self, action: dict[str, Any]) -> bool:
        """Whether the action is a whole body already, as an env's own examples often show it."""
        wrapper = self._wrapper
        if (
            wrapper is None
            or wrapper.name != self._key
            or self.is_stock
            or self._key in self._named
        ):
            return False
        strangers = action.keys() - set(self.step.names())
        if wrapper.name not in action or (
            strangers & set(self._named) if self._named else strangers
        ):
            return False
        kinds = {str(each.get("type")) for each in self._api.variants(wrapper.schema)}
        return isinstance(action[wrapper.name], dict) or kinds != {"object"}

    def _repeats(self, parameter: Parameter) -> bool:
        """Whether a step repeats the task's value. An action's field may only share its name."""
        if parameter not in self._own:
            return True
        needs_one = parameter.required or parameter.schema.get("default") is not None
        return is_about_the_task(parameter.name) and bool(needs_one or self._wrapper)

    def _signed(self, route: Route, values: dict[str, Any], place: str, ticket: Ticket) -> Request:
        if ticket.session:
            name, value = ticket.session
            declared = [each for each in route.names() if _plain(each) == _plain(name)]
            if not declared and self.session and self.session.place in ("query", "header"):
                route = replace(route, parameters=(*route.parameters, self.session))
            ours = dict.fromkeys(declared or [name], value)
            values = ours | values if is_about_the_task(name) else values | ours
        cookies = "; ".join(f"{name}={value}" for name, value in ticket.cookies.items())
        return _request(route, values, place, cookies)


def is_about_the_task(name: str) -> bool:
    return bool(_TASK.fullmatch(name))


def _request(route: Route, values: dict[str, Any], default: str, cookies: str = "") -> Request:
    """Each value goes where the route declares it, or else to the `default` place."""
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
    path = re.sub(r"\{(\w+)\}", lambda match: _segment(places["path"][match[1]]), route.path)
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


def _only(route: Route, *places: str) -> Route:
    return replace(route, parameters=tuple(p for p in route.parameters if p.place in places))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _segment(value: Any) -> str:
    if not (text := _text(value)).strip("."):
        raise UsageError(f"{text!r} cannot be part of a path; give another value")
    return quote(text, safe="", errors="replace")


def _plain(name: str) -> str:
    """`X-Session-Id` and `sessionId` are `session_id`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name[:100]).lower().removeprefix("x_")


def _is_id(value: Any) -> bool:
    return type(value) is int or (type(value) is str and 0 < len(value) <= 1000)


def _may_be_an_object(schema: dict[str, Any]) -> bool:
    return schema.get("type", "object") == "object" and not schema.keys() & {"enum", "const"}
