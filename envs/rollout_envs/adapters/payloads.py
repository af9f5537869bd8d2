"""Requests and replies through an adapter, which is the user's code and may raise anything."""

import json
from collections.abc import Iterator, Mapping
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

_FIX = "give JSON values that fit the env"


def encode_reset(adapter: Adapter, task: Mapping[str, Any]) -> bytes:
    try:
        if not isinstance(task, Mapping):
            raise TypeError(f"expected a dict, not {type(task).__name__}")
        return encode(adapter.reset_payload(task))
    except Exception as error:
        raise UsageError(f"the task cannot be sent ({describe(error)}); {_FIX}") from error


def encode_action(adapter: Adapter, action: Any) -> bytes:
    try:
        return encode(adapter.action_payload(action))
    except MemoryError:
        raise OutOfMemory from None
    except Exception as error:
        raise InvalidAction(f"the action cannot be sent ({describe(error)}); {_FIX}") from error


def read_reply(adapter: Adapter, reply: StepResult) -> StepResult:
    """What a policy sees of a reply. Raises `EpisodeLost` if it reports broken infrastructure."""
    try:
        result = adapter.result(reply)
        fault = adapter.fault(result.observation)
    except MemoryError:
        raise
    except Exception as error:
        raise unfit_reply(adapter, error) from error
    if fault:
        raise EpisodeLost(f"the env reported an infrastructure fault: {fault}; read its log")
    return result


def unfit_reply(adapter: Adapter, error: Exception) -> ProtocolError:
    unfit = ProtocolError(
        f"the reply does not fit {type(adapter).__name__} ({describe(error)[:500]}); "
        "check the adapter"
    )
    unfit.__cause__ = error
    return unfit


def is_about(error: EnvError, action: bytes) -> bool:
    """Whether a validation error concerns the action, and not an object that the env built."""
    problems = error.details.get("errors")
    sent = json.loads(action)
    parts = list(_parts(sent))
    names = {key for part in parts if isinstance(part, dict) for key in part}

    def fits(problem: Any) -> bool:
        match problem:
            case {"input": given, "loc": list(path)}:
                named = not path or problem.get("type") == "missing" or names & set(map(str, path))
                return bool(named) and given in parts
        return True  # it does not say

    return not isinstance(problems, list) or not problems or any(map(fits, problems))


def _parts(value: Any) -> Iterator[Any]:
    waiting = [value]
    while waiting:
        yield (part := waiting.pop())
        waiting += (
            part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
        )
