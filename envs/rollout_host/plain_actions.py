"""Reads the action of an env that does not use openenv, by its annotation or its Gym space."""

import inspect
import sys
from contextlib import suppress
from typing import Annotated, Any, TypeVar, get_origin, get_type_hints

from pydantic import AfterValidator, Field, PydanticUserError, TypeAdapter

from rollout_transports.errors import UsageError


class PlainAction:
    """Converts a frame's action to the type that an env's `step` takes.

    A frame's action is always an object, so any other value is sent as `{"action": VALUE}`.
    """

    def __init__(self, env: Any) -> None:
        hint = action_hint(env.step)
        try:
            self._validator: TypeAdapter[Any] = TypeAdapter(_action_type(hint, env))
            schema = self._schema = self._validator.json_schema()
        except PydanticUserError:
            raise UsageError(
                f"{type(env).__name__}.step takes a {getattr(hint, '__name__', hint)}, which JSON "
                "cannot hold; annotate it with a dataclass, a pydantic model or a plain type"
            ) from None
        branches = schema.get("anyOf", [schema])
        self._is_wrapped = not any(each.get("type", "object") == "object" for each in branches)

    def read(self, action: dict[str, Any]) -> Any:
        # The client blames the action only if the validation error quotes what it sent.
        sent = action.get("action", action or None) if self._is_wrapped else action
        return self._validator.validate_python(sent)

    def schema(self) -> dict[str, Any]:
        if not self._is_wrapped:
            return self._schema
        return {"type": "object", "properties": {"action": self._schema}, "required": ["action"]}


def action_hint(step: Any) -> Any:
    """Return the annotation of the first parameter of `step`, or `Any` if it has none."""
    return type_hints(step).get(next(iter(inspect.signature(step).parameters), ""), Any)


def type_hints(function: Any) -> dict[str, Any]:
    with suppress(NameError, TypeError):  # it names what is imported only for a type checker
        return get_type_hints(function)
    return {}


def _action_type(hint: Any, env: Any) -> Any:
    """Return the annotated type, or else a type for the members of the env's `action_space`."""
    space, numpy = getattr(env, "action_space", None), sys.modules.get("numpy")
    is_array = numpy and (get_origin(hint) or hint) is numpy.ndarray
    if not (is_array or hint is Any or isinstance(hint, TypeVar)):
        return hint
    if numpy and (is_array or getattr(space, "shape", None)):
        kind = getattr(space, "dtype", None)
        return Annotated[list[Any], AfterValidator(lambda values: numpy.asarray(values, kind))]
    if (count := getattr(space, "n", None)) is not None:
        first = int(getattr(space, "start", 0))
        return Annotated[int, Field(ge=first, le=first + int(count) - 1)]
    return {"Text": str, "Tuple": tuple[Any, ...]}.get(type(space).__name__, dict[str, Any])
