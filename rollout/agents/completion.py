"""A chat completion's reply: the parts that a policy uses."""

from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt

from .turn import Turn


class _Part(BaseModel):
    type: str = "text"
    text: str = ""


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: list[dict[str, Any]] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.text for part in self.content if part.type == "text")
        return self.content or self.refusal or ""


class _Token(BaseModel):
    logprob: float | None = None
    id: int | None = None  # llama.cpp's addition


class _Logprobs(BaseModel):
    content: list[_Token] | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None
    token_ids: list[int] | None = None


class _Usage(BaseModel):
    prompt_tokens: NonNegativeInt | None = None
    completion_tokens: NonNegativeInt | None = None


class Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None
    prompt_token_ids: list[int] | None = None

    def turn(self) -> Turn:
        choice, usage = self.choices[0], self.usage
        message, tokens = choice.message, (choice.logprobs and choice.logprobs.content) or []
        return Turn(
            text=message.text,
            reasoning=message.reasoning or message.reasoning_content,
            tool_calls=message.tool_calls or (),
            finish_reason=choice.finish_reason,
            usage={"prompt": usage.prompt_tokens or 0, "completion": usage.completion_tokens or 0}
            if usage
            else None,
            prompt_ids=self.prompt_token_ids,
            completion_ids=choice.token_ids or _if_whole([token.id for token in tokens]),
            logprobs=_if_whole([token.logprob for token in tokens]),
        )


def _if_whole(values: list[Any]) -> list[Any] | None:
    return values if values and None not in values else None
