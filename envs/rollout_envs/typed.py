"""What the typed adapters share."""

from typing import Any

from pydantic import BaseModel

from rollout_transports.dialects import as_reward
from rollout_transports.messages import StepResult


class OpenModel(BaseModel, extra="allow", defer_build=True):
    """Keeps the fields that it does not declare, as attributes and in dumps."""


class ClosedModel(BaseModel, extra="forbid", defer_build=True):
    """Refuses the fields that it does not declare, as a stock server does in an action."""


class EnvState(OpenModel):
    episode_id: str | None = None
    step_count: int = 0


def lift_verdict(result: StepResult) -> StepResult:
    """Honour a `done` or a `reward` that the env put inside the observation."""
    observation: dict[str, Any] = result.observation
    result.done = result.done or observation.get("done") is True
    if result.reward is None:
        result.reward = as_reward(observation.get("reward"))
    return result
