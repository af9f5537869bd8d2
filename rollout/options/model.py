"""The options that say how a model is reached and sampled, and how the agent talks to it."""

import json
from collections.abc import Callable
from os import PathLike
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import JsonValue, field_validator, model_validator

from .base import (
    ABOVE_ZERO,
    FINITE,
    Count,
    Integer,
    Names,
    Options,
    Reward,
    Seconds,
    Whole,
    option,
    real,
    whole,
)
from .env import RetryPolicy
from .price import Dollars, Price

ProviderName: TypeAlias = Literal[
    "openai", "azure", "anthropic", "openrouter", "deepseek", "vllm", "sglang", "llamacpp"
]


class ServerOptions(Options, frozen=True):
    """The options of any served model, a `Judge` too. Sampling is left to the server by default."""

    temperature: Annotated[float, real(0, FINITE, "T", "a number, 0 or more")] | None = option(
        None, "The sampling temperature."
    )
    top_p: Annotated[float, real(ABOVE_ZERO, 1, "P", "over 0, and up to 1")] | None = option(
        None, "Sample from the likeliest tokens that add up to this probability."
    )
    max_tokens: Count | None = option(None, "The most tokens in one reply of the model's.")
    seed: Integer | None = option(None, "Seeds the model's sampling.", flag="model-seed")
    system: str = option("", "Text to put before the model's instructions.", "TEXT")
    system_role: Literal["system", "developer", "user"] = option(
        "system", "The role of the message with the instructions."
    )
    logprobs: bool = option(False, "Ask for logprobs, and store them.")
    token_ids: bool = option(False, "Ask for token ids, and store them.")
    extra_body: dict[str, JsonValue] = option(
        {}, "More fields for each request.", "JSON", secret=True
    )

    api: Literal["chat", "responses"] = option(
        "chat", "Send requests to Chat Completions, or to Responses."
    )

    provider: ProviderName | None = option(
        None, "Whose API it is, if its address does not say.", affects_results=False
    )
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] | None = option(
        None,
        "What a request calls max_tokens. By default as the provider does.",
        affects_results=False,
    )
    api_key_env: str | None = option(
        "OPENAI_API_KEY", "The variable with the key.", "VAR", secret=True, affects_results=False
    )
    api_key_header: str | None = option(
        None,
        "Send the key in this header, and not as a bearer token.",
        "NAME",
        affects_results=False,
    )
    ca_file: str | PathLike[str] | None = option(
        None, "A private certificate authority.", "PEM", flag="model-ca-file", affects_results=False
    )
    concurrency: Count | None = option(
        None,
        "The most requests at once. By default as many as the server takes.",
        flag="model-concurrency",
        affects_results=False,
    )
    requests_per_minute: Count | None = option(
        None, "The most requests to send in any minute.", affects_results=False
    )
    tokens_per_minute: Count | None = option(
        None, "The most tokens to use in any minute.", affects_results=False
    )
    price: Price | None = option(
        None,
        "Dollars for a million input, cached and output tokens, like input=1.25,output=10.",
        "PRICES",
        affects_results=False,
    )
    max_cost: Dollars | None = option(
        None,
        "Stop the run, with its judges, at this many dollars. It can be resumed.",
        affects_results=False,
    )
    timeout: Seconds = option(
        600.0, "Seconds to wait for one reply.", flag="model-timeout", affects_results=False
    )
    retry: RetryPolicy = option(
        RetryPolicy(deadline=120, backoff=0.5, max_backoff=15),
        "How long to keep trying a request.",
        flag=False,
        affects_results=False,
    )

    @field_validator("extra_body")
    @classmethod
    def _can_be_sent(cls, body: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := body.keys() & {"model", "messages", "prompt", "stream", "n"}:
            raise ValueError(f"{min(taken)} is set by the policy; remove it")
        json.dumps(body, allow_nan=False)  # TOML has nan and inf, and JSON does not
        return body

    @model_validator(mode="after")
    def _refuse_limits_that_cannot_be_kept(self) -> Self:
        if self.max_cost and self.price is None:
            raise ValueError(
                "max_cost needs to know what tokens cost; give a price, which is 0 for a free "
                "model. To bound a judge alone, give it the max_cost"
            )
        if self.tokens_per_minute and (self.max_tokens or 0) >= self.tokens_per_minute:
            raise ValueError("max_tokens leaves no room in tokens_per_minute; lower it")
        return self


class ModelOptions(ServerOptions, frozen=True):
    """How a model plays: what it is shown, how its replies are read, and its limits."""

    instructions: str | None = option(
        None,
        "Replace the text that tells the model how to act. Empty for none.",
        "TEXT",
    )
    template: str | Callable[..., str] | None = option(
        None, "A Jinja template for each user turn, or MODULE:FUNCTION.", "JINJA"
    )
    history: Whole | None = option(None, "Keep only the last N turns in the chat.")
    observations: Literal["json", "text"] = option("json", "How observations are shown.")
    show_metadata: bool = option(False, "Show an observation's metadata too.")
    images: bool = option(False, "Send the images in observations and tool results.")
    plain_text: bool = option(False, "Send the reply as it is, where the action is one string.")
    structured: bool = option(False, "Hold replies to the action's schema.")
    max_chars: Count | None = option(None, "With structured: the longest text in an action.")
    native_tools: bool = option(True, "Use the API's tool calls, and not tools in the prompt.")
    reprompts: Annotated[int, whole(0, 100)] = option(
        0, "After an invalid reply, say what was wrong and ask again, up to N times a step."
    )
    forfeit_reward: Reward | None = option(
        None, "This model's own forfeit_reward, in place of the job's.", flag=False
    )
    episode_tokens: Count | None = option(
        None, "End an episode this many tokens after its first prompt."
    )
    run_tokens: Count | None = option(
        None, "Stop the run after this many tokens. It can be resumed.", affects_results=False
    )
    tokenizer: Any = option(None, "Send token ids, and keep those that come back.", "NAME")
    thinking: Literal["keep", "strip"] = option(
        "keep", "With a tokenizer: what becomes of the reasoning of earlier turns."
    )
    context_tokens: Annotated[int, whole(2)] | None = option(
        None, "With a tokenizer: the size of the context, if the server does not say."
    )

    agent_timeout: Seconds = option(
        600.0,
        "With a harness: the most seconds that the agent may neither step nor call the model.",
        affects_results=False,
    )
    agent_env: Names = option(
        (),
        "With a harness command: variables to give it although they are named like secrets.",
        "NAME",
        affects_results=False,
    )

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.structured and self.plain_text:
            raise ValueError("structured asks for JSON and plain_text for none; choose one")
        if self.max_chars and not self.structured:
            raise ValueError("max_chars is part of the schema, so it needs structured; add that")
        if self.tokenizer is not None and self.images:
            raise ValueError("images cannot be sent as token ids; leave out the tokenizer")
        if self.tokenizer is not None and self.api == "responses":
            raise ValueError("Responses takes no token ids; leave out the tokenizer or the api")
        return self
