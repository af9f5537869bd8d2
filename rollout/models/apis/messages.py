"""The server's side of Anthropic's Messages API."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rollout_transports.messages import encode

from ...episodes.episode import Turn
from ..completion import STOP_SEQUENCE
from .call import CallFailed, ModelCall
from .reading import (
    Json,
    content_in,
    function_tool,
    image_part,
    new_call,
    optional,
    refuse_fields,
    required,
    sampling_in,
    text_in,
    unsupported,
    with_images_moved,
)
from .writing import (
    CONTEXT_FULL,
    SentReplies,
    calls_of,
    finish_of,
    input_of,
    named_events,
    new_id,
    reasoning_of,
    usage_of,
)

# Claude Code starts its system prompt with this line. It differs in each request, so no prompt
# would extend the one before.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_EFFORTS = {"low": "low", "medium": "medium", "xhigh": "high", "max": "high"}  # high is the default
_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class MessagesApi:
    """An `Api` for Anthropic's Messages."""

    def __init__(self) -> None:
        self._sent = SentReplies()

    def read(self, body: Any) -> ModelCall:
        refuse_fields(body, ("container", "mcp_servers"))
        for edit in optional(body.get("context_management") or {}, "edits", list) or ():
            if not required(edit, "type", str).startswith("clear_thinking"):
                raise unsupported("context_management", edit["type"])
        optional(body, "thinking", dict)
        messages = [
            each for given in required(body, "messages", list) for each in self._read(given)
        ]
        if messages and messages[-1]["role"] == "assistant":
            raise CallFailed("a harness does not support a prefill; end with a user's message")
        if messages and (system := _BILLING_LINE.sub("", text_in(body, "system", _part))):
            messages.insert(0, {"role": "system", "content": system})
        tools = list(map(_tool, optional(body, "tools", list) or ()))
        return new_call(body, with_images_moved(messages), tools, "max_tokens", _fields(body))

    def _read(self, message: Any) -> Iterator[Json]:
        """Yield the chat messages that one message stands for."""
        if (role := required(message, "role", str)) not in ("user", "assistant", "system"):
            raise unsupported("role", role)
        # Claude Code has system messages within the chat, and many chat templates refuse that.
        role = "user" if role == "system" else role
        if type(message.get("content")) is str:
            yield {"role": role, "content": message["content"]}
            return
        read: Json = {"role": role}
        rest = []
        for block in required(message, "content", list):
            match role, required(block, "type", str):
                case "user", "tool_result":
                    yield _result(block)
                case "assistant", "tool_use":
                    call = required(block, "id", str), required(block, "name", str)
                    self._sent.add_call(read, *call, required(block, "input", dict), input_of)
                case "assistant", "thinking":
                    key, text = optional(block, "signature", str), required(block, "thinking", str)
                    read |= self._sent.reasoning(key, text)
                case "assistant", "redacted_thinking":
                    pass  # only Anthropic can read it, and no reply of ours has one
                case _:
                    rest.append(block)
        if rest or role == "assistant":
            read_content = content_in if role == "user" else text_in
            yield read | {"content": read_content({"content": rest}, "content", _part)}

    def reply(self, call: ModelCall, turns: list[Turn], model: str) -> bytes:
        (turn,) = turns
        prompt, completion, cached, reasoning = usage_of(turn)
        stop = turn.extra.get(STOP_SEQUENCE) if finish_of(turn) == "stop" else None
        stop = stop if stop in call.fields.get("stop", ()) else None
        reason = "stop_sequence" if stop else _STOP_REASONS[finish_of(turn)]
        message = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        usage = {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": completion,
            "output_tokens_details": {"thinking_tokens": reasoning},
        }
        blocks, end = self._blocks(call, turn), {"stop_reason": reason, "stop_sequence": stop}
        if not call.stream:
            return encode({**message, "content": blocks, **end, "usage": usage})
        empty: Json = {"content": [], **dict.fromkeys(end), "usage": usage | {"output_tokens": 0}}
        return named_events(
            [
                {"type": "message_start", "message": message | empty},
                *(each for at, block in enumerate(blocks) for each in _block_events(at, block)),
                {"type": "message_delta", "delta": end, "usage": usage},
                {"type": "message_stop"},
            ]
        )

    def _blocks(self, call: ModelCall, turn: Turn) -> list[Json]:
        blocks: list[Json] = []
        withheld = reasoning_of(turn)
        # An agent that did not ask for thinking may take the first block for the text.
        if withheld and (call.body.get("thinking") or {}).get("type") not in (None, "disabled"):
            text, key = withheld.get("reasoning_content", ""), self._sent.keep_reasoning(withheld)
            blocks, withheld = [{"type": "thinking", "thinking": text, "signature": key}], {}
        if turn.text or not turn.tool_calls:
            blocks.append({"type": "text", "text": turn.text})
        for each in calls_of(turn):
            self._sent.keep_call(each, withheld)
            name, given = each["function"]["name"], input_of(each["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": each["id"], "name": name, "input": given})
        return blocks

    def error(self, failure: CallFailed) -> bytes:
        usual = "api_error" if failure.status >= 500 else "invalid_request_error"
        message = f"prompt is too long: {failure}" if failure.code == CONTEXT_FULL else str(failure)
        error = {"type": _ERROR_TYPES.get(failure.status, usual), "message": message}
        return encode({"type": "error", "error": error})


def _part(block: Any) -> str | Json:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return text
        case {"type": "tool_reference", "tool_name": str(name)}:  # as Claude Code finds MCP tools
            return f"The tool {name} can now be called."
        case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
            return image_part(f"data:{kind};base64,{data}")
        case {"type": "image", "source": {"url": str(url)}}:
            return image_part(url)
    raise unsupported("content", block)


def _result(block: Json) -> Json:
    content = content_in(block, "content", _part)
    if block.get("is_error"):  # Chat Completions has no such flag
        mark = {"type": "text", "text": "Error:"}
        content = f"Error: {content}" if isinstance(content, str) else [mark, *content]
    return {"role": "tool", "tool_call_id": required(block, "tool_use_id", str), "content": content}


def _tool(tool: Any) -> Json:
    if (kind := optional(tool, "type", str)) not in (None, "custom"):
        raise unsupported("type of tool", kind)
    return function_tool(tool, "input_schema")


def _fields(body: Json) -> Json:
    fields = sampling_in(body) | {"stop": body.get("stop_sequences")}
    if choice := optional(body, "tool_choice", dict):
        named = {"type": "function", "function": {"name": choice.get("name")}}
        kind = required(choice, "type", str)
        fields["tool_choice"] = {"any": "required", "tool": named}.get(kind, kind)
        fields["parallel_tool_calls"] = False if choice.get("disable_parallel_tool_use") else None
    output = optional(body, "output_config", dict) or {}
    fields["reasoning_effort"] = _EFFORTS.get(optional(output, "effort", str))
    if wanted := output.get("format") or body.get("output_format"):
        described = {"name": "output", "schema": required(wanted, "schema", dict)}
        fields["response_format"] = {"type": "json_schema", "json_schema": described}
    return fields


def _block_events(index: int, block: Json) -> Iterator[Json]:
    empty: Json
    if block["type"] == "tool_use":
        empty = {"input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    else:
        empty = {name: "" for name in block if name != "type"}
        deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
    yield {"type": "content_block_start", "index": index, "content_block": block | empty}
    for delta in deltas:
        yield {"type": "content_block_delta", "index": index, "delta": delta}
    yield {"type": "content_block_stop", "index": index}
