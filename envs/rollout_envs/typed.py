"""Bases for the adapters' typed models."""

from pydantic import BaseModel


class OpenModel(BaseModel, extra="allow", defer_build=True):
    """Keeps the fields that it does not declare, as attributes and in dumps."""


class ClosedModel(BaseModel, extra="forbid", defer_build=True):
    """Refuses the fields that it does not declare, as a stock server does in an action."""


class EnvState(OpenModel):
    episode_id: str | None = None
    step_count: int = 0
