"""The server's side of Chat Completions."""

from collections.abc import Iterator
from time import time
from typing import Any

from rollout_transports.messages import encode

from ...episodes.episode import Turn
from .call import CallFailed, ModelCall
from .reading import (
    Json,
    content_in,
    image_part,
    new_call,
    optional,
    refuse_fields,
    required,
    unsupported,
    with_images_moved,
)
from .writing import calls_of, finish_of, logprobs_of, new_id, openai_error, reasoning_of, usage_of

_MOST_CHOICES = 128
_ROLES = ("user", "assistant", "tool", "system")
_REFUSED = ("audio", "web_search_options", "moderation", "functions", "function_call")
# Any other field is passed on, since servers have many of their own.
_NOT_PASSED_ON = {"model", "messages", "tools", "n", "stream", "stream_options", "modalities"}
_NOT_PASSED_ON |= {"max_tokens", "max_completion_tokens", "prediction", "service_tier", *_REFUSED}
_NOT_PASSED_ON |= {"metadata", "store", "user", "safety_identifier", "cache_control"}
_NOT_PASSED_ON |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}


class ChatApi:
    """An `Api` for Chat Completions. A message that needs no change is not copied."""

    def read(self, body: Any) -> ModelCall:
        refuse_fields(body, _REFUSED)
        if body.get("modalities") not in (None, ["text"]):
            raise unsupported("modalities", body["modalities"])
        messages = required(body, "messages", list)
        if not all(map(_is_plain, messages)):
            messages = with_images_moved([e if _is_plain(e) else _plain(e) for e in messages])
        tools = optional(body, "tools", list) or []
        for tool in tools:
            if (kind := required(tool, "type", str)) != "function":
                raise unsupported("type of tool", kind)
            required(required(tool, "function", dict), "name", str)
        optional(body, "stream_options", dict)
        limit = "max_completion_tokens" if body.get("max_tokens") is None else "max_tokens"
        fields = {name: value for name, value in body.items() if name not in _NOT_PASSED_ON}
        call = new_call(body, messages, tools, limit, fields)
        if (choices := optional(body, "n", int)) is not None:
            if not 1 <= choices <= _MOST_CHOICES:
                raise CallFailed(f"n must be from 1 to {_MOST_CHOICES}")
            call.choices = choices
        return call

    def reply(self, call: ModelCall, turns: list[Turn], model: str) -> bytes:
        head = {"id": new_id("chatcmpl-"), "created": int(time()), "model": model}
        choices = [_choice(call, index, turn) for index, turn in enumerate(turns)]
        if not call.stream:
            whole = {"object": "chat.completion", "choices": choices, "usage": _usage(turns)}
            return encode(head | whole)
        head["object"] = "chat.completion.chunk"
        chunks = [head | {"choices": [delta]} for each in choices for delta in _deltas(each)]
        if (call.body.get("stream_options") or {}).get("include_usage"):
            chunks.append(head | {"choices": [], "usage": _usage(turns)})
        return b"".join(b"data: %b\n\n" % each for each in [*map(encode, chunks), b"[DONE]"])

    def error(self, failure: CallFailed) -> bytes:
        return openai_error(failure)


def _is_plain(message: Any) -> bool:
    """Return whether a message can be passed on as it is. Raises `CallFailed` for a bad call."""
    if type(message) is not dict or message.get("role") not in _ROLES:
        return False
    if message.get("tool_calls") is None:
        return type(message.get("content")) is str
    try:  # a pattern would take several times as long
        for call in required(message, "tool_calls", list):
            function = call["function"]
            if not type(function["name"]) is type(function["arguments"]) is str:
                raise TypeError
    except (KeyError, TypeError):
        raise CallFailed(
            "each tool call must have a function, with its name and its arguments as strings"
        ) from None
    return (content := message.get("content")) is None or type(content) is str


def _plain(message: Any) -> Json:
    role = required(message, "role", str)
    role = "system" if role == "developer" else role  # which most chat templates do not know
    if role not in _ROLES:
        raise unsupported("role", role)
    plain: Json = message | {"role": role, "content": content_in(message, "content", _part)}
    _is_plain(plain)
    return plain


def _part(part: Any) -> str | Json:
    match kind := required(part, "type", str):
        case "text" | "refusal":
            return str(required(part, kind, str))
        case "image_url" if type(part.get(kind)) is str:
            return image_part(part[kind])
        case "image_url":
            return image_part(required(part.get(kind), "url", str), part[kind].get("detail"))
    raise unsupported("type of content", kind)


def _choice(call: ModelCall, index: int, turn: Turn) -> Json:
    message = {"role": "assistant", "content": turn.text, **reasoning_of(turn)}
    if turn.tool_calls:
        message |= {"content": turn.text or None, "tool_calls": calls_of(turn)}
    tokens = logprobs_of(turn) if call.fields.get("logprobs") else None
    logprobs = {"content": tokens, "refusal": None} if tokens else None
    reason = finish_of(turn)
    return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": reason}


def _deltas(choice: Json) -> Iterator[Json]:
    message, base = choice["message"], {"index": choice["index"], "finish_reason": None}
    yield base | {"delta": {"role": message.pop("role")}}
    calls = message.pop("tool_calls", ())
    yield base | {"delta": message, "logprobs": choice["logprobs"]}
    for index, call in enumerate(calls):
        yield base | {"delta": {"tool_calls": [call | {"index": index}]}}
    yield base | {"delta": {}, "finish_reason": choice["finish_reason"]}


def _usage(turns: list[Turn]) -> Json:
    """Return the usage of all the choices. The prompt counts once, as it does at OpenAI."""
    prompts, completions, cached, reasoning = zip(*map(usage_of, turns), strict=True)
    return {
        "prompt_tokens": prompts[0],
        "completion_tokens": sum(completions),
        "total_tokens": prompts[0] + sum(completions),
        "prompt_tokens_details": {"cached_tokens": cached[0]},
        "completion_tokens_details": {"reasoning_tokens": sum(reasoning)},
    }
