"""Parses a model server's reply, to a chat or to token ids, into a `Turn`."""

import json
import re
from typing import Any, Self

from pydantic import AliasChoices, BaseModel, Field, field_validator, model_validator
from pydantic_core import from_json, to_json

from ..episodes.episode import Turn

SENT_BACK = "sent_back"
"""A key of `Turn.extra`: fields to send back with the turn's tool calls, such as its reasoning."""
FROM_OLLAMA = "from_ollama"
"""A key of `Turn.extra`: whether the server is Ollama."""
STOP_SEQUENCE = "stop_sequence"
"""A key of `Turn.extra`: the stop sequence that ended the turn, if the server says which."""
TOKEN_LOGPROBS = "token_logprobs"
"""A key of `Turn.extra`: each `token` with its `logprob`, as JSON, which takes least memory."""
_MISSING = -9999  # what servers give for a logprob of minus infinity, or for none
_MOST_TOKENS = 2**32
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_REASONING_FIELDS = ("reasoning", "reasoning_content", "reasoning_details")
_LENGTH_REASONS = (
    "length",
    "max_tokens",
    "max_output_tokens",
    "model_length",
    "model_context_window",
)
_FILTER_REASONS = (
    "content_filter",
    "safety",
    "recitation",
    "prohibited_content",
    "blocklist",
    "refusal",
)


def read_body(body: bytes) -> Any:
    """Parse JSON leniently: a lone surrogate becomes U+FFFD, and NaN or Infinity `None`.

    Raises `ValueError` if the body is not JSON.
    """
    try:
        return from_json(body, allow_inf_nan=False)
    except ValueError:
        try:
            value = json.loads(body.decode(errors="replace"), parse_constant=lambda _: None)
            text = json.dumps(value, ensure_ascii=False)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
    return from_json(_LONE_SURROGATE.sub("\ufffd", text))


class _Part(BaseModel):
    type: str = "text"
    text: str = ""


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    reasoning_details: Any = None
    tool_calls: list[dict[str, Any]] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.text for part in self.content if part.type == "text")
        return self.content or self.refusal or ""


class _Token(BaseModel):
    logprob: float | None = None
    id: int | None = None  # llama.cpp's addition
    token: Any = None
    bytes: Any = None
    top_logprobs: list[dict[str, Any]] | None = None


class _Logprobs(BaseModel):
    content: list[_Token] | None = None
    token_logprobs: list[float | None] | None = None


class _Generation(BaseModel):
    text: str | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None
    token_ids: list[int] | None = Field(
        default=None, validation_alias=AliasChoices("token_ids", "response_token_ids")
    )

    @field_validator("finish_reason")
    @classmethod
    def _standardise_reason(cls, given: str | None) -> str | None:
        reason = (given or "").lower()
        if reason.startswith(_FILTER_REASONS):
            return "content_filter"
        return "length" if reason.startswith(_LENGTH_REASONS) else reason or None

    def tokens(self, count: int | None) -> dict[str, Any]:
        """Return the turn's ids and logprobs, each only if it has all `count` of them.

        llama.cpp leaves out the tokens that end within a character.
        """
        listed = (self.logprobs and self.logprobs.content) or []
        ids = self.token_ids if self.token_ids is not None else [each.id for each in listed]
        scores = (self.logprobs and self.logprobs.token_logprobs) or [e.logprob for e in listed]
        if self.token_ids is None and (not ids or None in ids or (count or len(ids)) != len(ids)):
            whole = bool(scores) and (None in ids or not ids)
            return {"logprobs": _none_if_missing(scores) if whole else None}
        return {
            "completion_ids": ids,
            "logprobs": _none_if_missing(scores) if len(scores) == len(ids) else None,
        }


class _Choice(_Generation):
    message: _Message | None = None
    prompt_token_ids: list[int] | None = None
    stop_reason: Any = None  # vLLM's addition
    matched_stop: Any = None  # SGLang's

    @model_validator(mode="after")
    def _has_a_message(self) -> Self:
        if self.message is None and self.finish_reason not in ("length", "content_filter"):
            raise ValueError("it has no message")
        return self


def _token_count(*names: str) -> Any:
    return Field(default=None, ge=0, le=_MOST_TOKENS, validation_alias=AliasChoices(*names))


class _Usage(BaseModel):
    prompt_tokens: int | None = _token_count("prompt_tokens", "input_tokens")
    completion_tokens: int | None = _token_count("completion_tokens", "output_tokens")
    total_tokens: int | None = _token_count("total_tokens")
    # These are not checked, since a reply is good even if they are not.
    prompt_tokens_details: Any = None
    completion_tokens_details: Any = None
    input_tokens_details: Any = None  # Responses
    output_tokens_details: Any = None
    prompt_cache_hit_tokens: Any = None  # DeepSeek
    cache_read_input_tokens: Any = None  # Anthropic's models behind a gateway
    cached_tokens: Any = None  # Moonshot and Together
    reasoning_tokens: Any = None  # SGLang


class Billed(BaseModel):
    """The token usage of any reply, which counts even if the rest of the reply is an error."""

    usage: _Usage | None = None
    timings: Any = None  # llama.cpp's addition

    def counts(self) -> dict[str, int] | None:
        """Return the counts of `prompt` and `completion` tokens.

        `cached` is part of the first and `reasoning` of the second. Each is left out if it is 0.
        """
        if (usage := self.usage) is None:
            return None
        # Gemini and xAI count the reasoning only in the total.
        prompt, total = usage.prompt_tokens or 0, usage.total_tokens or 0
        completion = max(usage.completion_tokens or 0, total - prompt)
        counts = {"prompt": prompt, "completion": completion}
        cached = (
            _within(usage.prompt_tokens_details or usage.input_tokens_details, "cached_tokens")
            or usage.prompt_cache_hit_tokens
            or usage.cache_read_input_tokens
            or usage.cached_tokens
            or _within(self.timings, "cache_n")
        )
        details = usage.completion_tokens_details or usage.output_tokens_details
        reasoning = _within(details, "reasoning_tokens") or usage.reasoning_tokens
        for name, part, whole in ("cached", cached, prompt), ("reasoning", reasoning, completion):
            if type(part) is int and min(part, whole) > 0:
                counts[name] = min(part, whole)
        return counts


def _within(details: Any, name: str) -> Any:
    return details.get(name) if isinstance(details, dict) else None


class ChatCompletion(Billed):
    """A reply from `/v1/chat/completions`."""

    choices: list[_Choice] = Field(min_length=1)
    prompt_token_ids: list[int] | None = None
    system_fingerprint: Any = None

    def turn(self) -> Turn:
        choice, usage = self.choices[0], self.counts()
        message = choice.message or _Message()
        reasoning = {name: each for name in _REASONING_FIELDS if (each := getattr(message, name))}
        extra = {SENT_BACK: reasoning, FROM_OLLAMA: self.system_fingerprint == "fp_ollama"}
        if stop := choice.stop_reason or choice.matched_stop:
            extra[STOP_SEQUENCE] = stop
        if choice.logprobs and choice.logprobs.content:
            extra[TOKEN_LOGPROBS] = to_json(choice.logprobs.content, exclude_none=True)
        return Turn(
            text=message.text,
            reasoning=message.reasoning or message.reasoning_content,
            tool_calls=list(map(_with_text_arguments, message.tool_calls or ())) or (),
            finish_reason=choice.finish_reason,
            usage=usage,
            prompt_ids=self.prompt_token_ids or choice.prompt_token_ids,
            extra=extra,
            **choice.tokens(usage["completion"] if usage else None),
        )


class TokenCompletion(Billed):
    """A reply from `/v1/completions`, or, with no `choices`, from llama.cpp's `/completion`."""

    choices: list[_Generation] = Field(default_factory=list)
    tokens: list[int] | None = None
    completion_probabilities: list[_Token] | None = None
    stop_type: str | None = None

    def turn(self) -> Turn:
        generation = (
            self.choices[0]
            if self.choices
            else _Generation.model_construct(
                finish_reason="length" if self.stop_type == "limit" else "stop",
                logprobs=_Logprobs(content=self.completion_probabilities),
                token_ids=self.tokens,
            )
        )
        count = self.usage.completion_tokens if self.usage else None
        return Turn(
            text=generation.text or "",
            finish_reason=generation.finish_reason,
            usage=self.counts(),
            **generation.tokens(count),
        )


def _none_if_missing(scores: list[float | None]) -> list[float | None]:
    return [each if each is not None and each > _MISSING else None for each in scores]


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Return the call with its arguments as JSON text, which is all that servers take back."""
    match call:
        case {"function": dict(function)} if not isinstance(function.get("arguments"), str):
            arguments = json.dumps(function.get("arguments") or {}, ensure_ascii=False)
            return {**call, "function": {**function, "arguments": arguments}}
    return call
