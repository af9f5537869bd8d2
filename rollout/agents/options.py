"""How a model is reached and sampled, and how the agent talks to it."""

import json
from collections.abc import Callable
from os import PathLike
from typing import Any, Literal, Self

from pydantic import Field, FiniteFloat, JsonValue, field_validator, model_validator

from ..models.providers import ProviderName
from ..pool.arguments import Options
from ..pool.settings import RetryPolicy
from .templates import compile_template

PLUMBING = {
    *("api_key_env", "api_key_header", "ca_file", "provider", "max_tokens_field"),
    *("concurrency", "timeout", "retry", "run_tokens"),
}
"""The options that change no result."""


class AgentOptions(Options, frozen=True):
    """Those that a trainer's agent has too. docs/models.md explains them."""

    template: str | Callable[..., str] | None = None
    history: int | None = Field(default=None, ge=0)
    observations: Literal["json", "text"] = "json"
    show_metadata: bool = False
    images: bool = False
    plain_text: bool = False
    reprompts: int = Field(default=0, ge=0, le=100)
    episode_tokens: int | None = Field(default=None, ge=1)
    thinking: Literal["keep", "strip"] = "keep"
    forfeit_reward: FiniteFloat | None = None

    @field_validator("template")
    @classmethod
    def _compiles(cls, template: Any) -> Any:
        compile_template(template)
        return template


class JudgeOptions(Options, frozen=True):
    """Those of any served model. A sampling setting that is `None` is left to the server."""

    temperature: FiniteFloat | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    max_tokens: int | None = Field(default=None, ge=1)
    seed: int | None = None
    system: str = ""
    system_role: Literal["system", "developer", "user"] = "system"
    logprobs: bool = False
    token_ids: bool = False
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)

    provider: ProviderName | None = None
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] | None = None
    api_key_env: str | None = Field(default="OPENAI_API_KEY", repr=False)
    api_key_header: str | None = None
    ca_file: str | PathLike[str] | None = None
    concurrency: int | None = Field(default=None, ge=1)
    timeout: float = Field(default=600, gt=0)
    retry: RetryPolicy = RetryPolicy(deadline=120, backoff=0.5, max_backoff=15)

    @field_validator("extra_body")
    @classmethod
    def _can_be_sent(cls, body: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := body.keys() & {"model", "messages", "prompt", "stream", "n"}:
            raise ValueError(f"{min(taken)} is the policy's to set; remove it")
        json.dumps(body, allow_nan=False)  # TOML has nan and inf, and JSON does not
        return body

    def prompt(self, instructions: str) -> list[dict[str, Any]]:
        return [{"role": self.system_role, "content": f"{self.system}\n\n{instructions}".strip()}]

    def decisive(self) -> dict[str, Any]:
        """The settings that change results, where they differ from the defaults."""
        given = ((name, getattr(self, name), it) for name, it in type(self).model_fields.items())
        return {
            name: _named(value)
            for name, value, it in given
            if name not in PLUMBING and value != it.get_default(call_default_factory=True)
        }


class ModelOptions(JudgeOptions, AgentOptions, frozen=True):
    native_tools: bool = True
    structured: bool = False
    max_chars: int | None = Field(default=None, ge=1)
    tokenizer: Any = None
    context_tokens: int | None = Field(default=None, ge=2)
    run_tokens: int | None = Field(default=None, ge=1)

    @model_validator(mode="after")
    def _go_together(self) -> Self:
        if self.structured and self.plain_text:
            raise ValueError("structured asks for JSON and plain_text for none; choose one")
        if self.max_chars and not self.structured:
            raise ValueError("max_chars is part of the schema, so it needs structured; add that")
        if self.tokenizer is None and (self.thinking == "strip" or self.context_tokens):
            raise ValueError("thinking and context_tokens need a tokenizer; give one")
        if self.tokenizer is not None and self.images:
            raise ValueError("images cannot be sent as token ids; leave out the tokenizer")
        return self


def _named(value: Any) -> Any:
    """A tokenizer or a function, as a resume knows it."""
    if isinstance(value, PathLike) or hasattr(value, "name_or_path"):
        return str(getattr(value, "name_or_path", value))
    if callable(value):
        named = value if hasattr(value, "__qualname__") else type(value)
        return f"{named.__module__}:{named.__qualname__}"
    return value
