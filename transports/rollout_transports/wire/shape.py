"""The description of a server's shape."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from ..errors import UsageError

_PATH = r"\.|[^.]+(\.[^.]+)*", "a dotted path in the reply, such as info.reward"
_ROUTE = r"((GET|POST|PUT|DELETE) )?(/[\w{}-][\w{}.-]*)+/?", "a path, such as /api/step"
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
    """The shape of a server written by hand. What is left out is read from the server.

    Args:
        action: `"bare"` as the whole message, `"wrapped"` under a key, or in the `"query"`.
        action_key: That key. By default `action` over HTTP, and `data` over WebSocket.
        reset: Where the reset's arguments go: `"body"`, `"query"`, or `"bare"` in a flat frame.
        session: `"global"` for one env, `"stateless"`, `"cookie"`, or the name of the id that goes
            with each step, as `"env_id"`, `"query.env_id"` or `"header.X-Session"`.
        observation: A dotted path in the reply, or `"."` for all of it.
        reset_observation: Likewise, in a reset's reply, if that differs from a step's.
        reward: Likewise.
        done: Likewise, or several with commas between, of which any ends the episode.
        truncated: Likewise, for a flag that says that the env cut the episode short.
        info: Likewise. Its keys join the step's `metadata`.
        reset_route: A path, such as `"/api/reset"` or `"GET /reset/{task}"`.
        step_route: Likewise.
        state_route: Likewise, or `"none"` if the server must not be asked for its state.
        label: The key that names a WebSocket frame's kind. By default `type`.
        counter: The field that counts an episode's steps, as `"observation.turn"`, or `"none"`.
        watch: `"off"` stops reading ids and step counts for signs of a restart.

    Raises:
        UsageError: A value is not of its form.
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
    return {key: value for key, value in asdict(wire).items() if value is not None}


def as_wire(*layers: WireLike) -> Wire:
    """Each layer overrides those before it."""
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


def how_to_state(key: str, *values: str) -> str:
    """For a message: the flag for each choice, and where else the setting can be given."""
    flags = " or ".join(f"--wire {key}={value}" for value in values)
    return f"{flags} (wire in a sweep file, or wire=Wire({key}=...))"


def nested(path: str, value: Any) -> dict[str, Any]:
    key, _, rest = path.partition(".")
    return {key: nested(rest, value) if rest else value}
