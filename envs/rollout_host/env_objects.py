"""Plays an env that is an object: an openenv `Environment`, or any with `reset` and `step`."""

import copy
import importlib
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import isfinite
from types import MethodType
from typing import Annotated, Any, Self, TypeVar, get_args, get_origin, get_type_hints

from pydantic import AfterValidator, BaseModel, Field, PydanticUserError, TypeAdapter
from pydantic_core import PydanticSerializationError, to_jsonable_python

from rollout_envs.frames import BAD_PARAMS, Frame, result_frame, rpc_error, schema_reply
from rollout_transports import hosting
from rollout_transports.errors import UsageError
from rollout_transports.messages import Kind
from rollout_transports.wire.replies import BAD_REWARD, Reader
from rollout_transports.wire.routes import IGNORED_ARGUMENT
from rollout_transports.wire.shape import Wire, stated

from .asgi import RunningApp
from .event_loop import LazyLoop
from .instance import Instance
from .shim import OpenEnvParts

_OPENENV = "openenv.core.env_server"
_BESIDE_THE_FIELDS = {"reward", "done"}


class _ObjectEnv(Instance):
    """An env whose methods are called directly, whether they are sync or async."""

    def __init__(self, env: Any, wire: Wire, loop: LazyLoop) -> None:
        self._reader, self._loop = Reader(wire), loop
        self._take(env)
        accepted = inspect.signature(self._method("reset")).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in accepted.values())
        self._reset_parameters = None if takes_any else accepted.keys()

    def copy_for(self, env: Any) -> Self:
        """Return a copy that plays another env of the same kind, without inspecting that anew."""
        copied = copy.copy(self)
        copied._take(env)
        return copied

    def _take(self, env: Any) -> None:
        self.env = env
        self._reported_wire: dict[str, str] = {}
        self._reset, self._step = (self._blocking(self._method(it)) for it in ("reset", "step"))

    def reset(self, arguments: dict[str, Any]) -> Frame:
        accepted = arguments.keys() if self._reset_parameters is None else self._reset_parameters
        fitting = {name: value for name, value in arguments.items() if name in accepted}
        frame = self._frame("reset", self._reset(**fitting))
        cautions = {
            f"{IGNORED_ARGUMENT} {name}": (
                f"the reset's argument {name[:100]!r} is not one that the env takes, which are: "
                f"{', '.join(accepted) or 'none':.300}. Rename it, or keep it from the env with "
                "--meta (meta=)"
            )
            for name in arguments
            if name not in accepted and name != "seed"  # the host has seeded the process
        }
        return frame | {hosting.CAUTIONS: cautions}

    def close(self) -> None:
        if close := getattr(self.env, "close", None):
            self._blocking(close)()

    def _method(self, name: str) -> Any:
        return getattr(self.env, name)

    def _blocking(self, method: Callable[..., Any]) -> Callable[..., Any]:
        if not inspect.iscoroutinefunction(method):
            return method
        self._loop.get_loop()  # now, so that a template makes it once for all episodes
        return lambda *arguments, **named: self._loop.run(method(*arguments, **named))

    def _frame(self, kind: Kind, returned: Any) -> Frame:
        reply = to_jsonable_python(returned, fallback=array_as_list)
        has_info = isinstance(returned, tuple) and len(reply) == 2 and type(reply[1]) is dict
        if kind == "reset" and not has_info and not (reply and type(reply) is dict):
            reply = {"observation": reply}
        frame = result_frame(self._reader.read(kind, reply))
        # The client is told where the reward and done were found in a dict. A tuple needs no note.
        if kind == "step" and type(reply) is dict and self._reported_wire != self._reader.learned:
            self._reported_wire = dict(self._reader.learned)
            return {hosting.WIRE: self._reported_wire, **frame}
        return frame


class PlainEnv(_ObjectEnv):
    """An env that does not use openenv. It may return Gym's tuples, or a dict of any shape."""

    def __init__(self, env: Any, wire: Wire, loop: LazyLoop) -> None:
        super().__init__(env, wire, loop)
        hint = _action_hint(env.step)
        try:
            self._validator: TypeAdapter[Any] = TypeAdapter(_action_type(hint, env))
            schema = self._schema = self._validator.json_schema()
        except PydanticUserError:
            raise UsageError(
                f"{type(env).__name__}.step takes a {getattr(hint, '__name__', hint)}, which JSON "
                "cannot hold; annotate it with a dataclass, a pydantic model or a plain type"
            ) from None
        branches = schema.get("anyOf", [schema])
        # A frame's action is always an object, so any other value is sent as {"action": VALUE}.
        self._is_wrapped = not any(each.get("type", "object") == "object" for each in branches)

    def step(self, action: dict[str, Any]) -> Frame:
        # The client blames the action only if the validation error quotes what it sent.
        sent = action.get("action", action or None) if self._is_wrapped else action
        return self._frame("step", self._step(self._validator.validate_python(sent)))

    def state(self) -> Frame:
        state = getattr(self.env, "state", None)
        state = self._blocking(state)() if callable(state) else state
        plain = to_jsonable_python({} if state is None else state, fallback=array_as_list)
        return {"type": "state", "data": plain if type(plain) is dict else {"state": plain}}

    def schema(self) -> dict[str, Any]:
        wrapped = {"type": "object", "properties": {"action": self._schema}, "required": ["action"]}
        return schema_reply(wrapped if self._is_wrapped else self._schema)


class OpenEnv(_ObjectEnv):
    """An openenv `Environment`, played as its own `/ws` would, by the installed openenv's code."""

    def __init__(self, env: Any, parts: OpenEnvParts, app: RunningApp, wire: Wire) -> None:
        super().__init__(env, wire, app.loop)
        self.parts, self._app, self._has_stated_wire = parts, app, bool(stated(wire))
        serialization = importlib.import_module(f"{_OPENENV}.serialization")
        self._serialize = serialization.serialize_observation
        self._deserialize = serialization.deserialize_action
        # A step skips the Python around pydantic's own code, wherever that adds nothing.
        self._validate = (model := parts.action_class).model_validate
        if getattr(self._validate, "__func__", None) is vars(BaseModel)["model_validate"].__func__:
            self._validate = model.__pydantic_validator__.validate_python
        self._plain_class: type | None = None  # of observations that need only `_dump_fields`

    def _take(self, env: Any) -> None:
        super()._take(env)
        session = getattr(env, "mcp_session", None)
        self._end_mcp_session = self._loop.enter_context(session()) if callable(session) else None

    def close(self) -> None:
        try:
            super().close()
        finally:
            if self._end_mcp_session:
                self._end_mcp_session()

    def step(self, action: dict[str, Any]) -> Frame:
        if "type" in action:  # only then does openenv look for an MCP action
            parsed = self._deserialize(action, self.parts.action_class)
        else:
            parsed = self._validate(action)
        if type(seen := self._step(parsed)) is self._plain_class:
            reward = (fields := seen.__dict__)["reward"]
            if not fields["metadata"] and (type(reward) is not float or isfinite(reward)):
                observed = self._dump_fields(seen, exclude=_BESIDE_THE_FIELDS)
                data = {"observation": observed, "reward": reward, "done": fields["done"]}
                return {"type": "observation", "data": data}
        return self._frame("step", seen)

    def state(self) -> Frame:
        state = self.env.state
        data = state.model_dump() if hasattr(state, "model_dump") else dict(state or {})
        return {"type": "state", "data": data}

    def call(self, request: dict[str, Any]) -> dict[str, Any]:
        if (handler := self.parts.mcp_handler) is None:
            return super().call(request)
        try:
            parsed = sys.modules[f"{_OPENENV}.mcp_types"].JsonRpcRequest(**request)
        except ValueError as error:
            return rpc_error(request, BAD_PARAMS, f"Invalid request: {error}")
        answer: dict[str, Any] = self._loop.run(handler(parsed, self.env)).model_dump()
        return answer

    def _method(self, name: str) -> Any:
        """Return the async form of a method if the env overrides it, or else the sync form."""
        method = getattr(self.env, f"{name}_async", None)
        base = getattr(sys.modules[_OPENENV].Environment, f"{name}_async")
        is_overridden = method and getattr(method, "__func__", method) is not base
        return method if is_overridden else getattr(self.env, name)

    def _frame(self, kind: Kind, returned: Any) -> Frame:
        data = self._serialize(returned)
        if self._has_stated_wire:
            return super()._frame(kind, data)
        if kind == "step" and _is_plain_dump(type(returned), data):
            self._plain_class = type(returned)
            self._dump_fields = returned.__pydantic_serializer__.to_python
        if type(reward := data["reward"]) is float and not isfinite(reward):
            # JSON turns the reward itself into null, so the client is told what it was.
            data["metadata"] = {**data.get("metadata", {}), BAD_REWARD: str(reward)}
        return {"type": "observation", "data": data}


def _is_plain_dump(model: Any, data: dict[str, Any]) -> bool:
    """Return whether openenv has put an observation's own fields, and no more, in this `data`."""
    return (
        getattr(model, "model_dump", None) is BaseModel.model_dump
        and data.keys() == {"observation", *_BESIDE_THE_FIELDS}
        and "metadata" in data["observation"]
        and data["observation"].keys() | _BESIDE_THE_FIELDS == model.model_fields.keys()
    )


def is_openenv(env: Any) -> bool:
    """Return whether an object is an openenv `Environment`, or is a subclass of it."""
    kind = env if inspect.isclass(env) else type(env)
    return _OPENENV in sys.modules and issubclass(kind, sys.modules[_OPENENV].Environment)


def app_for(env: Any, factory: Callable[[], Any]) -> Any:
    """Build the openenv app for an `Environment` or its class, as its author would have.

    Raises `UsageError` if the class of its action cannot be found.
    """
    openenv = sys.modules[_OPENENV]
    mcp_base = getattr(openenv, "MCPEnvironment", ())
    kind: Any = env if inspect.isclass(env) else type(env)
    # Binding drops `self` from the method's signature.
    step = MethodType(kind.step, kind) if inspect.isclass(env) else env.step
    if issubclass(kind, mcp_base):
        action, observation = openenv.CallToolAction, openenv.CallToolObservation
    else:
        action = _find_model(kind, openenv.Action, _action_hint(step))
        observation = _find_model(kind, openenv.Observation, _type_hints(step).get("return"))
    if action is None:
        raise UsageError(
            f"nothing says what action {kind.__name__}.step takes; annotate it, as in "
            "step(self, action: MyAction), or host the env's app"
        )
    named: Any = partial(factory)
    named.__name__ = kind.__name__
    return openenv.create_fastapi_app(named, action, observation or openenv.Observation)


def array_as_list(value: Any) -> Any:
    """Convert an array or a NumPy number for pydantic's encoder, and refuse anything else."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise PydanticSerializationError(f"it holds a {type(value).__name__}")


def _find_model(env: type, base: type, hint: Any) -> Any:
    """Return the subclass of `base` that is annotated, or else the only one that the env names."""
    generic = [each for parent in getattr(env, "__orig_bases__", ()) for each in get_args(parent)]
    for candidates in [hint], generic, vars(sys.modules[env.__module__]).values():
        classes = filter(inspect.isclass, candidates)
        found = {each for each in classes if base in getattr(each, "__mro__", ())[1:]}
        if len(found) == 1:
            return found.pop()
    return None


def _action_hint(step: Any) -> Any:
    """Return the annotation of the first parameter of `step`, or `Any` if it has none."""
    return _type_hints(step).get(next(iter(inspect.signature(step).parameters), ""), Any)


def _type_hints(function: Any) -> dict[str, Any]:
    with suppress(NameError, TypeError):  # it names what is imported only for a type checker
        return get_type_hints(function)
    return {}


def _action_type(hint: Any, env: Any) -> Any:
    """Return the annotated type, or else a type for the members of the env's `action_space`."""
    space, numpy = getattr(env, "action_space", None), sys.modules.get("numpy")
    is_array = numpy and (get_origin(hint) or hint) is numpy.ndarray
    is_number = numpy and inspect.isclass(hint) and issubclass(hint, numpy.number)
    if not (is_array or is_number or hint is Any or isinstance(hint, TypeVar)):
        return hint
    if numpy and (is_array or getattr(space, "shape", None)):
        kind = getattr(space, "dtype", None)
        as_array = AfterValidator(lambda values: numpy.asarray(values, kind))
        return Annotated[list[Any], Field(json_schema_extra=_box_schema(space)), as_array]
    if (count := getattr(space, "n", None)) is not None:
        first = int(getattr(space, "start", 0))
        return Annotated[int, Field(ge=first, le=first + int(count) - 1)]
    return {"Text": str, "Tuple": tuple[Any, ...]}.get(type(space).__name__, dict[str, Any])


def _box_schema(space: Any) -> dict[str, Any]:
    """Describe a `Box` whose parts have the same finite bounds. They are not enforced."""
    low, high = (set(getattr(getattr(space, it, None), "flat", ())) for it in ("low", "high"))
    if not (len(low) == len(high) == 1 and all(map(isfinite, low | high))):
        return {}
    kind = "number" if space.dtype.kind == "f" else "integer"
    schema = {"type": kind, "minimum": low.pop().item(), "maximum": high.pop().item()}
    for size in reversed(space.shape):
        schema = {"type": "array", "items": schema, "minItems": size, "maxItems": size}
    return schema
