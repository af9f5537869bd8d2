"""Puts a request in the form of the API that the model's server is asked through."""

from collections.abc import Iterator
from typing import Any

from pydantic import model_validator

from ...episodes.episode import Turn
from ..completion import SENT_BACK, ChatCompletion
from .call import CallFailed
from .items import WITH_LOGPROBS, call_item, read_part, reasoning_text
from .reading import Json, optional, required, without_nulls

_SENT_BACK_FIELDS = ("type", "id", "summary", "content", "encrypted_content")


def route(api: str, body: Json) -> tuple[str, Json, type[ChatCompletion]]:
    """Return the path, the body and the reply's type for a Chat Completions body under `api`."""
    if api == "responses":
        return "/v1/responses", _as_responses_body(body), ResponsesReply
    return "/v1/chat/completions", body, ChatCompletion


def _as_responses_body(chat: Json) -> Json:
    """Translate the fields that differ. The rest stay, for the server to take or to refuse."""
    body = {"store": False, "include": ["reasoning.encrypted_content"], **chat}
    body["input"] = [item for message in body.pop("messages") for item in _items_of(message)]
    for name in ("max_tokens", "max_completion_tokens"):
        if name in body:
            body["max_output_tokens"] = body.pop(name)
    if body.pop("logprobs", None):
        body["include"] = [*(body["include"] or ()), WITH_LOGPROBS]
    if tools := body.get("tools"):  # unlike in Chat Completions, a tool is strict by default
        body["tools"] = [_flat(each, "function", strict=False) for each in tools]
    if "tool_choice" in body:
        body["tool_choice"] = _flat(body["tool_choice"], "function")
    for group, name, value in (
        ("text", "format", _flat(body.pop("response_format", None), "json_schema")),
        ("text", "verbosity", body.pop("verbosity", None)),
        ("reasoning", "effort", body.pop("reasoning_effort", None)),
    ):
        if value is not None:
            body[group] = {name: value} | (body[group] if type(body.get(group)) is dict else {})
    return body


def _flat(given: Any, kind: str, **defaults: Any) -> Any:
    """Return an object of this `kind` with its details beside its type, and not within it."""
    if isinstance(given, dict) and isinstance(given.get(kind), dict):
        return {"type": kind, **defaults, **given[kind]}
    return given


def _items_of(message: Json) -> Iterator[Json]:
    role, content, calls = message["role"], message.get("content") or "", message.get("tool_calls")
    if isinstance(content, list):
        content = list(map(_input_part, content))
    if role == "tool":
        call_id = message.get("tool_call_id")
        yield {"type": "function_call_output", "call_id": call_id, "output": content}
        return
    if isinstance(details := message.get("reasoning_details"), list):
        yield from (e for e in details if isinstance(e, dict) and e.get("type") == "reasoning")
    if content or not calls:
        yield without_nulls({"role": role, "content": content, "phase": message.get("phase")})
    yield from map(call_item, calls or ())


def _input_part(part: Json) -> Json:
    match part:
        case {"type": "text", "text": text}:
            return {"type": "input_text", "text": text}
        case {"type": "image_url", "image_url": {"url": url} as image}:
            return {"type": "input_image", "image_url": url, "detail": image.get("detail", "auto")}
    return part


class ResponsesReply(ChatCompletion):
    """A reply from `/v1/responses`, read as the chat completion that says the same."""

    phase: str | None = None
    """Whether its text is commentary or the final answer, which some models need back."""

    @model_validator(mode="before")
    @classmethod
    def _from_response(cls, response: Any) -> Json:
        try:
            return _as_completion(response)
        except CallFailed as failure:
            raise ValueError(str(failure)) from None

    def turn(self) -> Turn:
        turn = super().turn()
        turn.extra[SENT_BACK].pop("reasoning_content", None)  # the items hold it
        turn.extra[SENT_BACK] |= without_nulls({"phase": self.phase})
        return turn


def _as_completion(response: Any) -> Json:
    texts, thoughts, kept, calls, phase = [], [], [], [], None
    logprobs: list[Any] = []
    for item in required(response, "output", list):
        match required(item, "type", str):  # the server itself has run any other kind of item
            case "message":
                phase = item.get("phase")
                for part in required(item, "content", list):
                    texts.append(str(read_part(part)))
                    logprobs += optional(part, "logprobs", list) or ()
            case "reasoning":
                thoughts.append(reasoning_text(item))
                # With nothing but an id, the server would look for an item that it has not stored.
                if item.get("encrypted_content") or item.get("content"):
                    kept.append(without_nulls({k: item.get(k) for k in _SENT_BACK_FIELDS}))
            case "function_call":
                function = {"name": required(item, "name", str), "arguments": item.get("arguments")}
                calls.append({"id": item.get("call_id"), "type": "function", "function": function})
    match response.get("status"), response.get("incomplete_details"):
        case "incomplete", {"reason": "content_filter"}:
            reason = "content_filter"
        case "incomplete", _:
            reason = "length"
        case "completed" | None, _:
            reason = "tool_calls" if calls else "stop"
        case _:
            reason = "error"
    message: Json = {"content": "".join(texts), "tool_calls": calls, "reasoning_details": kept}
    message["reasoning_content"] = "\n\n".join(filter(None, thoughts)) or None
    choice = {"message": message, "finish_reason": reason, "logprobs": {"content": logprobs}}
    return {"choices": [choice], "usage": response.get("usage"), "phase": phase}
