"""An env that is an object: an openenv `Environment`, or any class with `reset` and `step`."""

import importlib
import inspect
import math
import sys
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, get_args

from pydantic_core import PydanticSerializationError, to_jsonable_python

from rollout_envs.frames import BAD_PARAMS, Frame, result_frame, rpc_error
from rollout_transports import hosting
from rollout_transports.errors import UsageError
from rollout_transports.messages import Kind
from rollout_transports.wire.replies import BAD_REWARD, Reader
from rollout_transports.wire.routes import IGNORED_ARGUMENT
from rollout_transports.wire.shape import Wire, stated

from .asgi import RunningApp
from .event_loop import LazyLoop
from .instance import Instance
from .plain_actions import PlainAction, action_hint, hints_of
from .shim import Inside

_OPENENV = "openenv.core.env_server"


class _Object(Instance):
    def __init__(self, env: Any, wire: Wire, loop: LazyLoop) -> None:
        self._env, self._reader, self._loop = env, Reader(wire), loop
        self._told: dict[str, str] = {}
        reset, step = self._method("reset"), self._method("step")
        taken = inspect.signature(reset).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in taken.values())
        self._taken = None if takes_any else taken.keys()
        self._reset, self._step = self._blocking(reset), self._blocking(step)

    def reset(self, arguments: dict[str, Any]) -> Frame:
        taken = arguments.keys() if self._taken is None else self._taken
        fitting = {name: value for name, value in arguments.items() if name in taken}
        frame = self._frame("reset", self._reset(**fitting))
        cautions = {
            f"{IGNORED_ARGUMENT} {name}": (
                f"the reset's argument {name[:100]!r} is not one that the env takes, which are: "
                f"{', '.join(taken) or 'none':.300}. Rename it, or keep it from the env with "
                "--meta (meta=)"
            )
            for name in arguments
            if name not in taken and name != "seed"  # the host has seeded the process
        }
        return {hosting.CAUTIONS: cautions, **frame} if cautions else frame

    def close(self) -> None:
        if close := getattr(self._env, "close", None):
            self._blocking(close)()

    def _method(self, name: str) -> Any:
        return getattr(self._env, name)

    def _blocking(self, method: Callable[..., Any]) -> Callable[..., Any]:
        if not inspect.iscoroutinefunction(method):
            return method
        return lambda *arguments, **named: self._loop.run(method(*arguments, **named))

    def _frame(self, kind: Kind, returned: Any) -> Frame:
        reply = to_jsonable_python(returned, fallback=as_plain)
        has_info = isinstance(returned, tuple) and len(reply) == 2 and type(reply[1]) is dict
        if kind == "reset" and not has_info and not (reply and type(reply) is dict):
            reply = {"observation": reply}
        frame = result_frame(self._reader.read(kind, reply))
        # The parts of a tuple are known by their places, so there is nothing to tell.
        if kind == "step" and type(reply) is dict and self._told != self._reader.learned:
            self._told = dict(self._reader.learned)
            return {hosting.WIRE: self._told, **frame}
        return frame


class PlainEnv(_Object):
    """Its `step` may return what a server written by hand does, such as Gym's tuple."""

    def __init__(self, env: Any, wire: Wire, loop: LazyLoop) -> None:
        super().__init__(env, wire, loop)
        self._action = PlainAction(env)

    def step(self, action: dict[str, Any]) -> Frame:
        return self._frame("step", self._step(self._action.read(action)))

    def state(self) -> Frame:
        state = getattr(self._env, "state", None)
        state = self._blocking(state)() if callable(state) else state
        plain = to_jsonable_python({} if state is None else state, fallback=as_plain)
        return {"type": "state", "data": plain if type(plain) is dict else {"state": plain}}

    def schema(self) -> dict[str, Any]:
        anything = {"type": "object"}
        return {"action": self._action.schema(), "observation": anything, "state": anything}


class OpenEnv(_Object):
    """Asks and answers as openenv's own `/ws` does, with the installed release's functions."""

    def __init__(self, env: Any, inside: Inside, app: RunningApp, wire: Wire) -> None:
        super().__init__(env, wire, app.loop)
        self._inside, self._app, self._stated = inside, app, bool(stated(wire))
        self._serialization = importlib.import_module(f"{_OPENENV}.serialization")
        if callable(session := getattr(env, "mcp_session", None)):
            app.loop.hold(session())

    def step(self, action: dict[str, Any]) -> Frame:
        kind = self._inside.action_class
        # openenv looks for an MCP action only where there is a `type`.
        deserialize = self._serialization.deserialize_action
        read = deserialize(action, kind) if "type" in action else kind.model_validate(action)
        return self._frame("step", self._step(read))

    def state(self) -> Frame:
        state = self._env.state
        data = state.model_dump() if hasattr(state, "model_dump") else dict(state or {})
        return {"type": "state", "data": data}

    def call(self, request: dict[str, Any]) -> dict[str, Any]:
        if (handler := self._inside.mcp_handler) is None:
            return super().call(request)
        try:
            parsed = sys.modules[f"{_OPENENV}.mcp_types"].JsonRpcRequest(**request)
        except ValueError as error:
            return rpc_error(request, BAD_PARAMS, f"Invalid request: {error}")
        answer: dict[str, Any] = self._loop.run(handler(parsed, self._env)).model_dump()
        return answer

    def _method(self, name: str) -> Any:
        """The async form, if the env has one of its own."""
        later = getattr(self._env, f"{name}_async", None)
        base = getattr(sys.modules[_OPENENV].Environment, f"{name}_async")
        is_its_own = later and getattr(later, "__func__", later) is not base
        return later if is_its_own else getattr(self._env, name)

    def _frame(self, kind: Kind, returned: Any) -> Frame:
        data = self._serialization.serialize_observation(returned)
        if self._stated:
            return super()._frame(kind, data)
        if type(reward := data["reward"]) is float and not math.isfinite(reward):
            # The reward itself goes as null.
            data["metadata"] = {**data.get("metadata", {}), BAD_REWARD: str(reward)}
        return {"type": "observation", "data": data}


def is_openenv(env: Any) -> bool:
    """Whether it is an openenv `Environment`, or a class of them."""
    kind = env if inspect.isclass(env) else type(env)
    return _OPENENV in sys.modules and issubclass(kind, sys.modules[_OPENENV].Environment)


def app_for(env: Any, factory: Callable[[], Any]) -> Any:
    """The app that the author of an `Environment` would have made for it, or for its class."""
    openenv = sys.modules[_OPENENV]
    tools = getattr(openenv, "MCPEnvironment", ())
    kind: Any = env if inspect.isclass(env) else type(env)
    # Binding drops `self` from the method's signature.
    step = MethodType(kind.step, kind) if inspect.isclass(env) else env.step
    if issubclass(kind, tools):
        action, observation = openenv.CallToolAction, openenv.CallToolObservation
    else:
        action = _model_of(kind, openenv.Action, action_hint(step))
        observation = _model_of(kind, openenv.Observation, hints_of(step).get("return"))
    if action is None:
        raise UsageError(
            f"nothing says what action {kind.__name__}.step takes; annotate it, as in "
            "step(self, action: MyAction), or host the env's app"
        )
    named: Any = partial(factory)
    named.__name__ = kind.__name__
    return openenv.create_fastapi_app(named, action, observation or openenv.Observation)


def as_plain(value: Any) -> Any:
    """For what JSON cannot hold as it is, such as NumPy's values."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise PydanticSerializationError(f"it holds a {type(value).__name__}")


def _model_of(env: type, base: type, hint: Any) -> Any:
    """The subclass of `base` that is annotated, or else is the only one that the env names."""
    generic = [each for parent in getattr(env, "__orig_bases__", ()) for each in get_args(parent)]
    for near in [hint], generic, vars(sys.modules[env.__module__]).values():
        found = {e for e in near if inspect.isclass(e) and base in getattr(e, "__mro__", ())[1:]}
        if len(found) == 1:
            return found.pop()
    return None
