"""Base classes for the adapters' pydantic models."""

from typing import Any

from pydantic import BaseModel


class OpenModel(BaseModel, extra="allow", defer_build=True):
    """Keeps the fields that it does not declare, as attributes and in dumps."""


def _without_our_docstring(schema: dict[str, Any], model: type) -> None:
    """Keep docstrings out of schemas, so that editing one does not change any prompt."""
    if model.__module__.startswith("rollout_envs."):
        schema.pop("description", None)


class ClosedModel(
    BaseModel, extra="forbid", defer_build=True, json_schema_extra=_without_our_docstring
):
    """Refuses the fields that it does not declare, as a stock server does in an action."""


class EnvState(OpenModel):
    """The state that every stock server reports, with any other fields as attributes."""

    episode_id: str | None = None
    step_count: int = 0
