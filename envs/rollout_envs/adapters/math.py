"""The adapter for a maths env whose fields vary by deployment."""

from typing import Any

from pydantic import BaseModel

from rollout_transports.messages import StepResult

from .adapter import Adapter, EnvState, OpenModel


class MathAction(OpenModel):
    """An action with any fields. The server's `/schema` names the ones that it wants."""


class MathObservation(OpenModel):
    """An observation with any fields, which become attributes."""


class MathAdapter(Adapter):
    """Adapts a maths env whose fields vary by deployment, and so keeps all of them."""

    action_model = MathAction
    observation_model = MathObservation
    state_model = EnvState

    def action_payload(self, action: Any) -> dict[str, Any]:
        if isinstance(action, BaseModel):  # whole, with its defaults
            return action.model_dump(mode="json")
        return super().action_payload(action)

    def result(self, result: StepResult) -> StepResult:
        result.done = result.done or result.observation.get("done") is True
        return super().result(result)
