"""The server's side of OpenAI's Responses API."""

from collections.abc import Iterator
from time import time
from typing import Any

from rollout_transports.messages import encode

from ...episodes.episode import Turn
from .call import CallFailed, ModelCall
from .items import WITH_LOGPROBS, read_part, reasoning_text
from .reading import (
    Json,
    check_numbers,
    content_in,
    new_call,
    optional,
    refuse_fields,
    required,
    sampling_in,
    text_in,
    unsupported,
    with_images_moved,
    without_nulls,
)
from .response_tools import SEARCH, as_function, free_text, full_name, item_for, tools_in
from .stored_responses import StoredResponses
from .writing import (
    SentReplies,
    calls_of,
    finish_of,
    input_of,
    logprobs_of,
    named_events,
    new_id,
    openai_error,
    reasoning_of,
    usage_of,
)

_REFUSED = ("background", "conversation", "prompt", "context_management", "moderation")
_ECHOED = ("instructions", "max_output_tokens", "metadata", "previous_response_id", "reasoning")
_ECHOED_WITH_DEFAULTS = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
_ECHOED_WITH_DEFAULTS |= {"text": {"format": {"type": "text"}}, "temperature": None, "top_p": None}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_WITH_TOOLS = ("additional_tools", "tool_search_output")


class ResponsesApi:
    """An `Api` for Responses."""

    def __init__(self) -> None:
        self._sent, self._stored = SentReplies(), StoredResponses()

    def read(self, body: Any) -> ModelCall:
        refuse_fields(body, _REFUSED)
        check_numbers(body)
        instructions = optional(body, "instructions", str)
        messages = [{"role": "system", "content": instructions}] if instructions else []
        for item in (items := self._items(body)):
            self._read(item, messages)
        tools = [as_function(*each) for each in _tools(body, items).items()]
        messages = with_images_moved(messages)
        return new_call(body, messages, tools, "max_output_tokens", _fields(body))

    def _items(self, body: Json) -> list[Json]:
        """Return the request's whole history, with each reference replaced by its item."""
        previous = optional(body, "previous_response_id", str)
        return [
            self._stored.item(required(each, "id", str))
            if _kind_of(each) == "item_reference"
            else each
            for each in [*(self._stored.history(previous) if previous else ()), *_input_of(body)]
        ]

    def _read(self, item: Json, messages: list[Json]) -> None:
        """Add an item to the chat. The items of one reply make one message."""
        match kind := _kind_of(item), item.get("role"):
            case "reasoning", _:
                key = optional(item, "encrypted_content", str) or optional(item, "id", str)
                fields = self._sent.reasoning(key, reasoning_text(item))
                _open_reply(messages, "content", "tool_calls").update(fields)
            case "message", "assistant":
                _open_reply(messages, "content")["content"] = text_in(item, "content", read_part)
            case "message", "user":
                messages.append({"role": "user", "content": content_in(item, "content", read_part)})
            case "message", "system" | "developer":
                text = text_in(item, "content", read_part)
                if messages and messages[-1]["role"] == "system":  # many templates take only one
                    text = f"{messages.pop()['content']}\n\n{text}"
                messages.append({"role": "system", "content": text})
            case "function_call", _:
                call = required(item, "call_id", str), full_name(item)
                arguments = required(item, "arguments", str)
                self._sent.add_call(_open_reply(messages), *call, arguments, str)
            case "custom_tool_call", _:
                call = required(item, "call_id", str), full_name(item)
                given = {"input": required(item, "input", str)}
                self._sent.add_call(_open_reply(messages), *call, given, free_text)
            case "function_call_output" | "custom_tool_call_output", _:
                result = {"role": "tool", "tool_call_id": required(item, "call_id", str)}
                messages.append(result | {"content": content_in(item, "output", read_part)})
            case "tool_search_call", _:
                call, given = (
                    (required(item, "call_id", str), SEARCH),
                    required(item, "arguments", dict),
                )
                self._sent.add_call(_open_reply(messages), *call, given, input_of)
            case "tool_search_output", _:
                result = {"role": "tool", "tool_call_id": required(item, "call_id", str)}
                names = ", ".join(tools_in([item])) or "none"
                messages.append(result | {"content": f"These tools can now be called: {names}."})
            case "additional_tools", _:
                pass
            case _, role:
                raise unsupported(*(("role", role) if kind == "message" else ("item", kind)))

    def reply(self, call: ModelCall, turns: list[Turn], model: str) -> bytes:
        (turn,), body = turns, call.body
        reason = _INCOMPLETE.get(finish_of(turn))
        status = "incomplete" if reason else "completed"
        output = [each | {"status": status} for each in self._output(call, turn)]
        response: Json = {"id": new_id("resp_"), "object": "response", "created_at": int(time())}
        response |= {"model": model, "error": None, **_ECHOED_WITH_DEFAULTS}
        response |= without_nulls({k: body.get(k) for k in (*_ECHOED, *_ECHOED_WITH_DEFAULTS)})
        if body.get("store") is not False:
            previous = body.get("previous_response_id")
            self._stored.add(response["id"], previous, _input_of(body), output)
        end: Json = {"status": status, "incomplete_details": reason and {"reason": reason}}
        end |= {"output": output, "usage": _usage(turn)}
        if not call.stream:
            return encode(response | end)
        started = response | dict.fromkeys(end) | {"status": "in_progress", "output": []}
        events = [
            ("created", {"response": started}),
            ("in_progress", {"response": started}),
            *(each for index, item in enumerate(output) for each in _item_events(index, item)),
            (status, {"response": response | end}),
        ]
        return named_events(
            {"type": f"response.{name}", "sequence_number": number, **fields}
            for number, (name, fields) in enumerate(events)
        )

    def _output(self, call: ModelCall, turn: Turn) -> Iterator[Json]:
        if reasoning := reasoning_of(turn):
            text, key = reasoning.get("reasoning_content"), self._sent.keep_reasoning(reasoning)
            summary = [{"type": "summary_text", "text": text}] if text else []
            # Some clients send back only the id, and others only the encrypted content.
            yield {"type": "reasoning", "id": key, "summary": summary, "encrypted_content": key}
        if turn.text or not turn.tool_calls:
            logprobs = (logprobs_of(turn) if call.fields.get("logprobs") else None) or []
            part = {"type": "output_text", "text": turn.text, "annotations": []}
            content = [{**part, "logprobs": logprobs}]
            yield {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": content}
        tools = _tools(call.body, self._items(call.body)) if turn.tool_calls else {}
        for each in calls_of(turn):
            self._sent.keep_call(each, {})
            yield item_for(each, tools)

    def error(self, failure: CallFailed) -> bytes:
        return openai_error(failure)


def _input_of(body: Json) -> list[Any]:
    if type(body.get("input")) is str:
        return [{"role": "user", "content": body["input"]}]
    return optional(body, "input", list) or []


def _kind_of(item: Any) -> str:
    return optional(item, "type", str) or ("message" if "role" in item else "item_reference")


def _tools(body: Json, items: list[Json]) -> dict[str, Json]:
    return tools_in([body, *(each for each in items if each.get("type") in _WITH_TOOLS)])


def _open_reply(messages: list[Json], *unset: str) -> Json:
    """Return the last message if it is a reply that lacks the `unset` fields, or add a new one."""
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or any(map(last.get, unset)):
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _fields(body: Json) -> Json:
    text, choice = optional(body, "text", dict) or {}, body.get("tool_choice")
    if type(choice) is dict and choice.get("type") in ("function", "custom"):
        choice = {"type": "function", "function": {"name": full_name(choice)}}
    fields = sampling_in(body) | {
        "tool_choice": choice,
        "parallel_tool_calls": body.get("parallel_tool_calls"),
        "reasoning_effort": optional(body.get("reasoning") or {}, "effort", str),
        "verbosity": optional(text, "verbosity", str),
    }
    if WITH_LOGPROBS in (optional(body, "include", list) or ()) or body.get("top_logprobs"):
        fields["logprobs"] = True
    else:
        fields["top_logprobs"] = None
    wanted = dict(optional(text, "format", dict) or {})
    if (kind := wanted.pop("type", "text")) != "text":
        described = {"json_schema": wanted} if kind == "json_schema" else {}
        fields["response_format"] = {"type": kind, **described}
    return fields


def _usage(turn: Turn) -> Json:
    prompt, completion, cached, reasoning = usage_of(turn)
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": completion,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": prompt + completion,
    }


def _item_events(index: int, item: Json) -> Iterator[tuple[str, Json]]:
    """Yield the name and the fields of each event that streams an item."""
    if item["type"] == "tool_search_call":
        for name in ("added", "done"):
            yield f"output_item.{name}", {"output_index": index, "item": item}
        return
    field, part_event, text_event = {
        "reasoning": ("summary", "reasoning_summary_part", "reasoning_summary_text"),
        "message": ("content", "content_part", "output_text"),
        "function_call": ("arguments", None, "function_call_arguments"),
        "custom_tool_call": ("input", None, "custom_tool_call_input"),
    }[item["type"]]
    place = {"output_index": index, "item_id": item["id"]}
    empty = item | {field: [] if part_event else "", "status": "in_progress"}
    yield "output_item.added", {"output_index": index, "item": empty}
    if part_event is None:
        yield f"{text_event}.delta", place | {"delta": item[field]}
        yield f"{text_event}.done", place | {field: item[field], "name": item["name"]}
    elif item[field]:
        (part,), place = item[field], place | {f"{field}_index": 0}
        logprobs = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
        yield f"{part_event}.added", place | {"part": part | {"text": ""}}
        yield f"{text_event}.delta", place | {"delta": part["text"]} | logprobs
        yield f"{text_event}.done", place | {"text": part["text"]} | logprobs
        yield f"{part_event}.done", place | {"part": part}
    yield "output_item.done", {"output_index": index, "item": item}
