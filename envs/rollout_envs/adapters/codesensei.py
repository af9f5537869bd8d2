"""The adapter for CodeSensei, in which a model fixes a function and the server tests it.

That server does not speak OpenEnv's protocol, so its dialect is here too.
"""

import json
import uuid
from collections.abc import Mapping
from typing import Any

from pydantic import Field

from rollout_transports.dialects import Dialect
from rollout_transports.messages import Kind, Reply, StepResult, decode, encode, invalid_reply
from rollout_transports.wire.replies import server_error, with_reward
from rollout_transports.wire.shape import Wire

from .adapter import Adapter, ClosedModel, OpenModel, typed_action
from .model_text import code_action, fenced, paragraphs


class CodeSenseiAction(ClosedModel):
    """The whole corrected code."""

    proposed_fix: str


class CodeSenseiTest(OpenModel):
    test_name: str = ""
    passed: bool = False
    error_message: str | None = None


class CodeSenseiObservation(OpenModel):
    """The buggy and the current code, and the result of each test."""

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
    """The session's id, and how many fixes have been tried."""

    session_id: str | None = None
    attempt: int | None = None


class CodeSenseiAdapter(Adapter):
    """Adapts CodeSensei, over either transport. A model replies with a block of code."""

    action_model = CodeSenseiAction
    observation_model = CodeSenseiObservation
    state_model = CodeSenseiState
    dialect = "codesensei"
    volatile = frozenset({"session_id"})

    def reset_payload(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {}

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
        return typed_action(self, code_action(text, "proposed_fix"))

    def instructions(self, schema: Mapping[str, Any] | None = None) -> str:
        return "Fix the bug. Reply with the whole corrected code in one fenced code block."


class CodeSenseiDialect(Dialect):
    """CodeSensei's protocol: flat messages with no envelope, over WebSocket or HTTP."""

    goodbye = None
    refuses_when_full = False
    wire = Wire(action="bare", reset="body", session="session_id")

    def recognises(self, first: Any) -> bool:
        return first.buggy_code is not None

    def frame(self, kind: Kind, body: bytes) -> bytes:
        # Not `decode`, which refuses the lone surrogates that a model can put in an action.
        fields = {"session_id": str(uuid.uuid4())} if kind == "reset" else json.loads(body)
        return encode({**fields, "type": kind})

    def parse(self, kind: Kind, raw: bytes) -> Reply:
        data = decode(raw)
        if data.pop("type", None) == "error" or ("error" in data and "done" not in data):
            details = data["data"] if type(data.get("data")) is dict else data
            raise server_error({"message": data.get("error", ""), **details})
        if kind == "state":
            return data
        if type(data.get("done")) is not bool:
            raise invalid_reply("has no 'done' field that is true or false")
        return with_reward(StepResult(data, done=data["done"]), data.get("reward"))

    def continues(self, first: StepResult, before: StepResult, after: StepResult) -> bool:
        """Detect a restarted server, which makes up a new session under the id it is given."""
        was, now = (each.observation.get("attempt") for each in (before, after))
        problem = after.observation.get("buggy_code")
        went_back = type(was) is type(now) is int and before is not first and 0 < now <= was
        return not (
            went_back or (problem and first.observation.get("buggy_code") not in (None, problem))
        )
