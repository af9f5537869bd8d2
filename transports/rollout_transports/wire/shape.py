"""`Wire`: the settings that describe the requests and replies of a non-standard server."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from ..errors import UsageError

_PATH = r"\.|[^.]+(\.[^.]+)*", "a dotted path in the reply, such as info.reward"
_ROUTE = r"((GET|POST|PUT|DELETE) )?(/[\w{}-][\w{}.-]*)+/?", "a path, such as /api/step"
# For each setting, the pattern that it must match and the advice if it does not.
_FORMS = {
    "action": ("bare|wrapped|query", "bare, wrapped or query"),
    "action_key": (r"[\w-]+(\.[\w-]+)*", "the key that the action goes under"),
    "reset": ("body|query|bare", "body, query or bare"),
    "session": (
        r"((query|header|body)\.)?[\w-]+",
        "global, stateless, cookie, or the id's name: env_id, query.env_id or header.X-Session",
    ),
    "observation": _PATH,
    "reset_observation": _PATH,
    "reward": _PATH,
    "done": _PATH,
    "truncated": _PATH,
    "info": _PATH,
    "reset_route": _ROUTE,
    "step_route": _ROUTE,
    "state_route": (f"none|{_ROUTE[0]}", "none, or a path such as /api/state"),
    "label": (r"[\w-]+", "the key that names a frame's kind, such as type"),
    "counter": (
        r"none|(state|observation|metadata)\.[\w-]+",
        "none, or a field such as state.step",
    ),
    "watch": ("on|off", "on or off"),
}


@dataclass(frozen=True, kw_only=True)
class Wire:
    """Describes the messages of a server that does not use OpenEnv's standard format.

    Every setting is optional. What is left out is learned from the server at first contact.

    Args:
        action: How an action is sent: `"bare"` as the whole message, `"wrapped"` under a key, or in
            the `"query"` string.
        action_key: The key of a wrapped action. By default `action` over HTTP, and `data` over
            WebSocket.
        reset: Where a reset's arguments go: `"body"`, `"query"`, or `"bare"` in a flat frame.
        session: How episodes are kept apart: `"global"` for one env, `"stateless"`, `"cookie"`, or
            the name of the id that goes with each step, as `"env_id"`, `"query.env_id"` or
            `"header.X-Session"`.
        observation: The observation's dotted path in a reply, or `"."` for the whole reply.
        reset_observation: The observation's path in a reset's reply, if it differs from a step's.
        reward: The path of the reward.
        done: The path of the flag that ends an episode, or several with commas between.
        truncated: The path of a flag that says that the env cut the episode short.
        info: The path of an object whose keys are added to the step's `metadata`.
        reset_route: The route of a reset, such as `"/api/reset"` or `"GET /reset/{task}"`.
        step_route: The route of a step.
        state_route: The route of the state, or `"none"` if the server must not be asked for it.
        label: The key that names a WebSocket frame's kind. By default `type`.
        counter: The field that counts an episode's steps, as `"observation.turn"`, or `"none"`.
        watch: `"off"` stops checking ids and step counts for signs of a restart.

    Raises:
        UsageError: A value has the wrong form, or `action_key` is given for an unwrapped action.
    """

    action: Literal["bare", "wrapped", "query"] | None = None
    action_key: str | None = None
    reset: Literal["body", "query", "bare"] | None = None
    session: str | None = None
    observation: str | None = None
    reset_observation: str | None = None
    reward: str | None = None
    done: str | None = None
    truncated: str | None = None
    info: str | None = None
    reset_route: str | None = None
    step_route: str | None = None
    state_route: str | None = None
    label: str | None = None
    counter: str | None = None
    watch: Literal["on", "off"] | None = None

    def __post_init__(self) -> None:
        for key, value in stated(self).items():
            form, fix = _FORMS[key]
            if not (isinstance(value, str) and re.fullmatch(form, value)):
                raise UsageError(f"the wire's {key} is {value!r:.100}; use {fix}")
        if self.action_key and self.action not in (None, "wrapped"):
            raise UsageError(f"a {self.action} action goes under no key; leave action_key out")

    def __repr__(self) -> str:
        return f"Wire({', '.join(f'{key}={value!r}' for key, value in stated(self).items())})"


WireLike = Wire | Mapping[str, str] | None


def stated(wire: Wire) -> dict[str, Any]:
    """Return the settings of `wire` that are not `None`."""
    return {key: value for key, value in asdict(wire).items() if value is not None}


def as_wire(*layers: WireLike) -> Wire:
    """Merge `Wire`s or dicts, later ones overriding. Raise `UsageError` for a bad setting."""
    wire = Wire()
    for layer in layers:
        keys = stated(layer) if isinstance(layer, Wire) else {} if layer is None else layer
        if not isinstance(keys, Mapping):
            raise UsageError("wire is a Wire or a dict, such as Wire(action='bare')")
        for key in keys.keys() - _FORMS.keys():
            raise UsageError(f"a wire has no key {key!r:.100}; use one of: {', '.join(_FORMS)}")
        changes: dict[str, Any] = {"action_key": None} if "action" in keys else {}
        wire = replace(wire, **{**changes, **keys})
    return wire


def wire_hint(key: str, *values: str) -> str:
    """Return the text that tells a user how to set a wire's `key` to one of `values`."""
    flags = " or ".join(f"--wire {key}={value}" for value in values)
    return f"{flags} (wire in a sweep file, or wire=Wire({key}=...))"


def nested(path: str, value: Any) -> dict[str, Any]:
    """Return `value` inside one dict for each key of the dotted `path`."""
    key, _, rest = path.partition(".")
    return {key: nested(rest, value) if rest else value}
