"""How a model is reached, prompted and sampled."""

import json
from typing import Any

from pydantic import Field, FiniteFloat, JsonValue, field_validator

from ..pool.arguments import Options
from ..pool.settings import RetryPolicy

USUAL_KEY_VARIABLE = "OPENAI_API_KEY"
PLUMBING = {"api_key_env", "concurrency", "timeout", "retry"}
"""The options that change no result."""


class ModelOptions(Options, frozen=True):
    """A sampling setting that is `None` is left to the server."""

    temperature: FiniteFloat | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    max_tokens: int | None = Field(default=None, ge=1)
    seed: int | None = None
    """Each turn of each sample gets a seed of its own, derived from this one."""
    system: str = ""
    """Put before the adapter's instructions."""
    native_tools: bool = True
    """False describes the tools in the prompt, for a server that has no tool calls."""
    forfeit_reward: FiniteFloat = 0.0
    """Added to the rewards so far when the model's reply holds no valid action."""
    logprobs: bool = False
    token_ids: bool = False
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)

    api_key_env: str | None = Field(default=USUAL_KEY_VARIABLE, repr=False)
    concurrency: int = Field(default=16, ge=1)
    timeout: float = Field(default=600, gt=0)
    retry: RetryPolicy = RetryPolicy(deadline=120, backoff=0.5, max_backoff=15)

    @field_validator("extra_body")
    @classmethod
    def _can_be_sent(cls, body: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := body.keys() & {"model", "messages", "stream", "n"}:
            raise ValueError(f"{min(taken)} is the policy's to set; remove it")
        json.dumps(body, allow_nan=False)  # TOML has nan and inf, and JSON does not
        return body

    def decisive(self) -> dict[str, Any]:
        """The settings that change results, where they differ from the defaults."""
        return self.model_dump(exclude=PLUMBING, exclude_defaults=True)

    def request_fields(self) -> dict[str, Any]:
        fields = self.model_dump(include={"temperature", "top_p", "max_tokens"}, exclude_none=True)
        if self.logprobs:
            fields["logprobs"] = True
        if self.token_ids:
            fields["return_token_ids"] = True
        return fields | self.extra_body
