"""Calls an adapter, which is the user's code, and turns whatever it raises into a typed error."""

import json
from collections.abc import Mapping
from typing import Any

from rollout_transports.errors import (
    EnvError,
    EpisodeLost,
    InvalidAction,
    OutOfMemory,
    ProtocolError,
    UsageError,
    describe,
)
from rollout_transports.messages import StepResult, encode

from .adapter import Adapter

_ADVICE = "give JSON values that fit the env"


def encode_reset(adapter: Adapter, task: Mapping[str, Any]) -> bytes:
    """Return the body of a reset. Raises `UsageError` if the task cannot be sent."""
    try:
        if not isinstance(task, Mapping):
            raise TypeError(f"expected a dict, not {type(task).__name__}")
        return encode(adapter.reset_payload(task))
    except Exception as error:
        raise UsageError(f"the task cannot be sent ({describe(error)}); {_ADVICE}") from error


def encode_action(adapter: Adapter, action: Any) -> bytes:
    """Return the body of a step. Raises `InvalidAction` if the action cannot be sent."""
    try:
        return encode(adapter.action_payload(action))
    except MemoryError:
        raise OutOfMemory from None
    except Exception as error:
        raise InvalidAction(f"the action cannot be sent ({describe(error)}); {_ADVICE}") from error


def read_reply(adapter: Adapter, reply: StepResult) -> StepResult:
    """Return a reply as a policy sees it.

    Raises `ProtocolError` if the adapter rejects it, and `EpisodeLost` if it reports a fault.
    """
    try:
        result = adapter.result(reply)
        fault = adapter.fault(result.observation)
    except MemoryError:
        raise
    except Exception as error:
        raise reply_mismatch_error(adapter, error) from error
    if fault:
        raise EpisodeLost(f"the env reported an infrastructure fault: {fault}; read its log")
    return result


def reply_mismatch_error(adapter: Adapter, error: Exception) -> ProtocolError:
    """Return the error to raise for a reply on which the adapter raised `error`."""
    unfit = ProtocolError(
        f"the reply does not fit {type(adapter).__name__} ({describe(error)[:500]}); "
        "check the adapter"
    )
    unfit.__cause__ = error
    return unfit


def blames_the_action(error: EnvError, action: bytes) -> bool:
    """Return whether a validation error is about the action, and not an object the env built."""
    problems = error.details.get("errors")
    parts = _nested_values(json.loads(action))
    names = {key for part in parts if isinstance(part, dict) for key in part}

    def blames_action(problem: Any) -> bool:
        match problem:
            case {"input": given, "loc": list(path)}:
                named = not path or problem.get("type") == "missing" or names & set(map(str, path))
                return bool(named) and given in parts
        return True  # the server does not say which input failed

    return not isinstance(problems, list) or not problems or any(map(blames_action, problems))


def _nested_values(value: Any) -> list[Any]:
    values = [value]
    for each in values:  # it grows as it is read, so that deep nesting needs no recursion
        if isinstance(each, dict | list):
            values += each.values() if isinstance(each, dict) else each
    return values
