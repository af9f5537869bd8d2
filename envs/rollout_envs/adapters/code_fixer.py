"""The adapter for a code-repair env whose actions are commands, such as `run_tests`."""

from collections.abc import Mapping
from typing import Any

from rollout_transports.messages import StepResult
from rollout_transports.wire.replies import with_reward

from .adapter import Adapter, ClosedModel, EnvState, OpenModel
from .model_text import fenced, paragraphs


class CodeFixerAction(ClosedModel):
    """A command, such as run_tests, and its payload."""

    type: str
    payload: Any = None


class CodeFixerObservation(OpenModel):
    """The current code, and the results of its tests."""

    code: str | None = None
    logs: str | list[Any] | None = None
    test_score: int | float | None = None
    total_tests: int | None = None
    steps: int | None = None


class CodeFixerAdapter(Adapter):
    """Adapts a code-repair env whose actions are commands, and whose reset takes no arguments."""

    action_model = CodeFixerAction
    observation_model = CodeFixerObservation
    state_model = EnvState
    default_action = {"type": "run_tests"}  # noqa: RUF012

    def reset_payload(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {}  # its reset takes no arguments, and runs give every task a seed

    def action_payload(self, action: Any) -> dict[str, Any]:
        fields = super().action_payload(action)
        return {name: value for name, value in fields.items() if value is not None}

    def result(self, result: StepResult) -> StepResult:
        result.done = result.done or result.observation.get("done") is True
        if result.reward is None:
            with_reward(result, result.observation.get("reward"))
        return super().result(result)

    def render(self, observation: CodeFixerObservation) -> str:
        logs, score = observation.logs, observation.test_score
        return paragraphs(
            fenced(observation.code),
            None if score is None else f"Test score: {score}. Tests: {observation.total_tests}.",
            "\n".join(map(str, logs)) if isinstance(logs, list) else logs,
        )

    def instructions(self, schema: Mapping[str, Any] | None = None) -> str:
        # Only the server knows which commands it has.
        served = schema and schema.get("action")
        text = Adapter().instructions(schema) if served else super().instructions()
        return f'{text}\nFor example, {{"type": "run_tests"}} runs the tests.'
