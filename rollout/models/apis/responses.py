"""The server's side of OpenAI's Responses API."""

from collections.abc import Iterator
from time import time
from typing import Any

from rollout_transports.messages import encode

from ...episodes.episode import Turn
from .call import CallFailed, ModelCall
from .items import WITH_LOGPROBS, call_item, read_part, reasoning_text
from .reading import (
    Json,
    check_numbers,
    content_in,
    function_tool,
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
from .stored_responses import StoredResponses
from .writing import (
    SentReplies,
    calls_of,
    finish_of,
    logprobs_of,
    named_events,
    new_id,
    object_in,
    openai_error,
    reasoning_of,
    usage_of,
)

_REFUSED = ("background", "conversation", "prompt", "context_management", "moderation")
_ECHOED = ("instructions", "max_output_tokens", "metadata", "previous_response_id", "reasoning")
_ECHOED_WITH_DEFAULTS = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
_ECHOED_WITH_DEFAULTS |= {"text": {"format": {"type": "text"}}, "temperature": None, "top_p": None}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
# A custom tool takes free text. The model is shown a function with that as its one argument.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class ResponsesApi:
    """An `Api` for Responses."""

    def __init__(self) -> None:
        self._sent, self._stored = SentReplies(), StoredResponses()

    def read(self, body: Any) -> ModelCall:
        refuse_fields(body, _REFUSED)
        check_numbers(body)
        instructions = optional(body, "instructions", str)
        messages = [{"role": "system", "content": instructions}] if instructions else []
        previous = optional(body, "previous_response_id", str)
        for item in [*(self._stored.history(previous) if previous else ()), *_input_of(body)]:
            self._read(item, messages)
        tools = [_function(name, tool) for name, _, tool in _tools_in(body)]
        messages = with_images_moved(messages)
        return new_call(body, messages, tools, "max_output_tokens", _fields(body))

    def _read(self, item: Any, messages: list[Json]) -> None:
        """Add an item to the chat. The items of one reply make one message."""
        kind = optional(item, "type", str) or ("message" if "role" in item else "item_reference")
        match kind, item.get("role"):
            case "item_reference", _:
                self._read(self._stored.item(required(item, "id", str)), messages)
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
                call = required(item, "call_id", str), _full_name(item)
                arguments = required(item, "arguments", str)
                self._sent.add_call(_open_reply(messages), *call, arguments, str)
            case "custom_tool_call", _:
                call = required(item, "call_id", str), _full_name(item)
                given = {"input": required(item, "input", str)}
                self._sent.add_call(_open_reply(messages), *call, given, _free_text)
            case "function_call_output" | "custom_tool_call_output", _:
                result = {"role": "tool", "tool_call_id": required(item, "call_id", str)}
                messages.append(result | {"content": content_in(item, "output", read_part)})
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
        declared = {name: (namespace, tool) for name, namespace, tool in _tools_in(call.body)}
        for each in calls_of(turn):
            self._sent.keep_call(each, {})
            item = call_item(each) | {"id": new_id("fc_")}
            namespace, tool = declared.get(item["name"], (None, {}))
            if namespace:
                item |= {"namespace": namespace, "name": tool["name"]}
            if tool.get("type") == "custom":
                item |= {"type": "custom_tool_call", **_free_text(item.pop("arguments"))}
            yield item

    def error(self, failure: CallFailed) -> bytes:
        return openai_error(failure)


def _input_of(body: Json) -> list[Any]:
    if type(body.get("input")) is str:
        return [{"role": "user", "content": body["input"]}]
    return optional(body, "input", list) or []


def _open_reply(messages: list[Json], *unset: str) -> Json:
    """Return the last message if it is a reply that lacks the `unset` fields, or add a new one."""
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or any(map(last.get, unset)):
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _full_name(named: Json) -> str:
    """Return the name by which the model knows a tool, which starts with its namespace."""
    name, namespace = required(named, "name", str), optional(named, "namespace", str)
    return f"{namespace.removesuffix('__')}__{name}" if namespace else str(name)


def _tools_in(body: Json) -> Iterator[tuple[str, str | None, Json]]:
    """Yield each tool after its full name and its namespace, as Codex has for each MCP server."""
    for given in optional(body, "tools", list) or ():
        is_group = required(given, "type", str) == "namespace"
        namespace = required(given, "name", str) if is_group else None
        for tool in required(given, "tools", list) if is_group else [given]:
            if (kind := required(tool, "type", str)) not in ("function", "custom"):
                raise unsupported("type of tool", kind)
            yield _full_name(tool | {"namespace": namespace}), namespace, tool


def _function(name: str, tool: Json) -> Json:
    if tool["type"] == "custom":
        description = optional(tool, "description", str) or ""
        if grammar := optional(tool.get("format") or {}, "definition", str):
            description += f"\n\nThe input must follow this grammar:\n{grammar}"
        tool = {"description": description.strip(), "parameters": _FREE_TEXT}
    return function_tool(tool | {"name": name}, "parameters")


def _free_text(arguments: str) -> Json:
    text = (object_in(arguments) or {}).get("input")
    return {"input": text if isinstance(text, str) else arguments}


def _fields(body: Json) -> Json:
    text, choice = optional(body, "text", dict) or {}, body.get("tool_choice")
    if type(choice) is dict and choice.get("type") in ("function", "custom"):
        choice = {"type": "function", "function": {"name": _full_name(choice)}}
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
