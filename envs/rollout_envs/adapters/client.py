"""An adapter that borrows the payload and parsing methods of an OpenEnv client."""

import dataclasses
import inspect
import typing
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from pydantic import BaseModel, TypeAdapter

from rollout_transports.errors import UsageError, describe
from rollout_transports.messages import StepResult
from rollout_transports.wire.replies import BAD_REWARD, REWARD_PARTS, SEVERAL_REWARDS, with_reward

from .adapter import Adapter, fields_of
from .tools import CallTool, ListTools, ToolsAdapter, ToolsObservation

_METHODS = ("_step_payload", "_parse_result", "_parse_state")
_CACHED = ("_instance", "_action_validator")
_UNUSED_URL = "http://unused.invalid"  # a client needs an address, but never connects


def is_env_client(client: Any) -> bool:
    """Check for the methods of an `EnvClient`, which needs no import and fits every release."""
    return all(callable(getattr(client, name, None)) for name in _METHODS)


def instantiate(cls: type[Any], fix: str, **arguments: Any) -> Any:
    """Build an instance of a user's class. Any error becomes a `UsageError` ending in `fix`."""
    try:
        return cls(**arguments)
    except UsageError:
        raise
    except Exception as error:
        call = f"{cls.__name__}({', '.join(f'{name}=...' for name in arguments)})"
        raise UsageError(f"cannot build {call} ({describe(error)}); {fix}") from error


def is_mcp_client(client: Any) -> bool:
    return hasattr(client, "list_tools")


class ClientAdapter(Adapter):
    """Encodes actions and parses replies with an env's own OpenEnv client, which never connects.

    Args:
        client: An `EnvClient` subclass, or an instance of one.
        volatile: As for `Adapter`.
        replayable: As for `Adapter`. It is false by default for an MCP client.

    Raises:
        UsageError: `client` is not an `EnvClient`.
    """

    def __init__(
        self, client: Any, *, volatile: Collection[str] = (), replayable: bool | None = None
    ) -> None:
        if not is_env_client(client):
            raise UsageError(f"{client!r} is not an EnvClient; it needs {', '.join(_METHODS)}")
        self.client = client
        self._has_tools = is_mcp_client(client)
        if self._has_tools:  # tools may act on the outside world
            self.replayable = False
        super().__init__(volatile=volatile, replayable=replayable)
        self._action_type = _action_type(type(self._instance))
        if self._action_type and issubclass(self._action_type, BaseModel):
            self.action_model = self._action_type

    def action_payload(self, action: Any) -> dict[str, Any]:
        if isinstance(action, CallTool | ListTools):  # the client does not know these classes
            action = action.model_dump()
            if not (self.action_model and "tool_name" in self.action_model.model_fields):
                return dict(action)
        if isinstance(action, Mapping):
            if self._action_validator is None:
                return self._untyped_payload(dict(action))
            action = self._action_validator.validate_python(action)
        return dict(self._instance._step_payload(action))

    def result(self, result: StepResult) -> StepResult:
        parsed = self._instance._parse_result(
            {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
        )
        metadata = getattr(parsed, "metadata", None) or result.metadata
        for key in result.metadata.keys() & {BAD_REWARD, REWARD_PARTS, SEVERAL_REWARDS}:
            metadata = {**metadata, key: result.metadata[key]}
        read = StepResult(parsed.observation, None, bool(parsed.done), metadata, result.truncated)
        return with_reward(read, parsed.reward)

    def state(self, payload: dict[str, Any]) -> Any:
        return self._instance._parse_state(payload)

    def fault(self, observation: Any) -> str | None:
        if not self._has_tools:
            return None
        return ToolsAdapter().fault(ToolsObservation.model_validate(fields_of(observation)))

    def render(self, observation: Any) -> str:
        return super().render(fields_of(observation))

    def _untyped_payload(self, action: dict[str, Any]) -> dict[str, Any]:
        if self._has_tools:  # an MCP client would send the dict as a string
            return action
        try:
            return dict(self._instance._step_payload(action))
        except AttributeError:  # the client wants an object, of a class that it does not declare
            return action

    @cached_property
    def _instance(self) -> Any:
        if not isinstance(self.client, type):
            return self.client
        return instantiate(self.client, "give an instance of it", base_url=_UNUSED_URL)

    @cached_property
    def _action_validator(self) -> TypeAdapter[Any] | None:
        return TypeAdapter(self._action_type) if self._action_type else None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached objects, since a client may hold locks and sessions."""
        return {name: each for name, each in vars(self).items() if name not in _CACHED}


def _action_type(client: Any) -> type[Any] | None:
    """Find the action's model or dataclass, in `_step_payload`'s hint or the generic base."""
    candidates: list[Any] = []
    with suppress(NameError, TypeError):  # a name imported only for type checkers
        hints = typing.get_type_hints(client._step_payload)
        candidates += [hint for name, hint in hints.items() if name != "return"][:1]
    for each in client.__mro__:
        for base in vars(each).get("__orig_bases__", ()):
            candidates += typing.get_args(base)[:1]
    typed = (each for each in candidates if inspect.isclass(each))
    return next((t for t in typed if issubclass(t, BaseModel) or dataclasses.is_dataclass(t)), None)
