"""The adapter for an env that compiles, checks and times the GPU kernels that a model writes."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from .adapter import Adapter, ClosedModel, EnvState, OpenModel, typed_action
from .model_text import code_action, paragraphs


class KernelAction(ClosedModel):
    """The source of one kernel."""

    code: str
    language: str | None = None
    """Only newer servers know this field, so it is sent only when set."""


class KernelObservation(OpenModel):
    """The problem after a reset, and then how far each kernel got and how fast it ran."""

    problem: str | None = None
    task_id: str | None = None
    stage: str | None = None
    """ready, format, compile, runtime, timeout, correctness, timed or infrastructure."""
    feedback: str | None = None
    correct: bool | None = None
    speedup: float | None = None
    turn: int | None = None
    max_turns: int | None = None


class KernelState(EnvState):
    """The task, and the kernels tried so far."""

    task_id: str | None = None
    level: int | str | None = None
    best_speedup: float | None = None
    history: list[Any] = Field(default_factory=list)


class KernelAdapter(Adapter):
    """Adapts the GPU kernel env. Its rewards depend on timing, so episodes are never replayed."""

    action_model = KernelAction
    observation_model = KernelObservation
    state_model = KernelState
    replayable = False
    step_timeout = 360.0  # the server allows a step 300 s
    modal_auth = True

    def action_payload(self, action: Any) -> dict[str, Any]:
        fields = dict(action) if hasattr(action, "model_dump") else action
        if isinstance(fields, Mapping):
            fields = {name: value for name, value in fields.items() if name != "metadata"}
        return KernelAction.model_validate(fields).model_dump(exclude_none=True)

    def fault(self, observation: KernelObservation) -> str | None:
        if observation.stage != "infrastructure":
            return None
        return (observation.feedback or "the kernel could not be evaluated")[:500]

    def render(self, observation: KernelObservation) -> str:
        if observation.stage in (None, "ready"):
            return paragraphs(observation.problem, observation.feedback)
        summary = f"Stage: {observation.stage}."
        if observation.correct and observation.speedup is not None:
            summary += f" Correct, with a speedup of {observation.speedup:.3g}x."
        if observation.turn and observation.max_turns:
            summary += f" Turn {observation.turn} of {observation.max_turns}."
        return paragraphs(summary, observation.feedback)

    def parse(self, text: str) -> Any:
        return typed_action(self, code_action(text, "code"))

    def instructions(self, schema: Mapping[str, Any] | None = None) -> str:
        return "Reply with your complete solution in one fenced code block."
