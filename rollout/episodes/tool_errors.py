"""Tool calls that broke in the tool. A dead backend gives these, in episodes that are scored."""

from collections.abc import Iterable
from typing import Any

from .episode import Step

_KINDS = ("execution_error", "timeout", "transport_error")  # the others are the caller's mistakes


def tool_errors(steps: Iterable[Step | dict[str, Any]]) -> list[str]:
    """A message for each. The steps are an episode's, with any adapter's types, or a row's."""
    found = []
    for step in steps:
        observation = _field(step, "observation")
        error = _field(observation, "error")
        if error is not None and _field(error, "error_type") in _KINDS:
            found.append(f"{_field(observation, 'tool_name')}: {_field(error, 'message')}")
    return found


def _field(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else getattr(value, name, None)
