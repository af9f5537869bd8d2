"""CodeSensei: the model fixes a function, and the server runs its tests."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from .adapter import Adapter
from .model_text import code_action, fenced, paragraphs
from .typed import ClosedModel, OpenModel


class CodeSenseiAction(ClosedModel):
    proposed_fix: str


class CodeSenseiTest(OpenModel):
    test_name: str = ""
    passed: bool = False
    error_message: str | None = None


class CodeSenseiObservation(OpenModel):
    session_id: str | None = None
    buggy_code: str | None = None
    current_code: str | None = None
    error_output: str | None = None
    test_results: list[CodeSenseiTest] = Field(default_factory=list)
    tests_passed: int = 0
    tests_total: int = 0
    reward: float | None = None
    done: bool = False
    attempt: int = 0
    max_attempts: int = 6
    feedback: str | None = None


class CodeSenseiState(OpenModel):
    session_id: str | None = None
    attempt: int | None = None


class CodeSenseiAdapter(Adapter):
    action_model = CodeSenseiAction
    observation_model = CodeSenseiObservation
    state_model = CodeSenseiState
    dialect = "codesensei"
    volatile = frozenset({"session_id"})

    def render(self, observation: CodeSenseiObservation) -> str:
        failures = [test for test in observation.test_results if not test.passed]
        return paragraphs(
            fenced(observation.current_code or observation.buggy_code),
            f"{observation.tests_passed} of {observation.tests_total} tests pass. "
            f"Attempts used: {observation.attempt} of {observation.max_attempts}.",
            "\n".join(f"- {each.test_name}: {each.error_message or 'failed'}" for each in failures),
            observation.error_output,
            observation.feedback,
        )

    def parse(self, text: str) -> Any:
        return self._typed(code_action(text, "proposed_fix"))

    def instructions(self, schema: Mapping[str, Any] | None = None) -> str:
        return "Fix the bug. Reply with the whole corrected code in one fenced code block."
