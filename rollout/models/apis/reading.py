"""Checks the parts of a request that all the APIs have, and puts them in the common form."""

import reprlib
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any, TypeAlias

from pydantic_core import to_json

from rollout_transports.messages import encode

from .call import CallFailed, ModelCall

Json: TypeAlias = dict[str, Any]

_KINDS = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "an array",
    dict: "an object",
}
_SAMPLING: dict[str, type] = {"top_k": int, "seed": int, "top_logprobs": int, "logprobs": bool}
_SAMPLING |= dict.fromkeys(["temperature", "top_p", "min_p", "repetition_penalty"], float)
_SAMPLING |= {"presence_penalty": float, "frequency_penalty": float, "chat_template_kwargs": dict}
_CHECKED = _SAMPLING | {"response_format": dict, "parallel_tool_calls": bool}


def optional(holder: Any, name: str, kind: type) -> Any:
    """Return a field of a JSON object, or `None`. Raises `CallFailed` if it is of another kind."""
    if type(holder) is not dict:
        raise CallFailed(f"expected an object that may have {name}, but got {_shown(holder)}")
    value = holder.get(name)
    if value is None or type(value) is kind or (kind is float and type(value) is int):
        return value
    raise CallFailed(f"{name} must be {_KINDS[kind]}, but is {_shown(value)}")


def required(holder: Any, name: str, kind: type) -> Any:
    """Return a field of a JSON object. Raises `CallFailed` if it is missing or of another kind."""
    if (value := optional(holder, name, kind)) is None:
        raise CallFailed(f"{name} is missing from {_shown(holder)}")
    return value


def unsupported(what: str, value: Any) -> CallFailed:
    """Return the error for something that would change the reply, and that cannot be passed on."""
    return CallFailed(
        f"a harness does not support the {what} {_shown(value)}; turn it off in the agent. It "
        "passes on text, images and the tools that the agent defines and runs itself",
        code="unsupported_parameter",
    )


def refuse_fields(body: Any, names: Iterable[str]) -> None:
    """Raise `CallFailed` if the body is not an object, or if it sets one of these fields."""
    if type(body) is not dict:
        raise CallFailed(f"the request's body must be an object, but is {_shown(body)}")
    for name in names:
        if body.get(name) not in (None, False, []):
            raise unsupported("field", name)


def check_numbers(value: Json) -> None:
    """Raise `CallFailed` for a number such as 1e999, which is read but cannot be written."""
    try:
        if b"Infinity" in to_json(value):  # which is much faster, but also finds it in a string
            encode(value)
    except ValueError:
        raise CallFailed("the request has a number that is too large") from None


def _shown(value: Any) -> str:
    return reprlib.repr(value)[:200]


def image_part(url: str, detail: Any = None) -> Json:
    chosen = {"detail": detail} if detail in ("low", "high") else {}
    return {"type": "image_url", "image_url": {"url": url, **chosen}}


def content_in(holder: Json, name: str, read_part: Callable[[Any], str | Json]) -> str | list[Json]:
    """Return a message's content: one text, or parts if `read_part` finds an image among them."""
    if type(content := holder.get(name)) is str:
        return content
    return _joined([read_part(each) for each in optional(holder, name, list) or ()])


def text_in(holder: Json, name: str, read_part: Callable[[Any], str | Json]) -> str:
    """Return the content of a message that may hold no image."""
    if isinstance(content := content_in(holder, name, read_part), str):
        return content
    raise CallFailed("only a user's message or a tool's result may hold an image")


def _joined(parts: list[Any]) -> str | list[Json]:
    """Join neighbouring texts, or a chat template might make a control token of two of them."""
    if all(type(each) is str for each in parts):
        return "\n".join(parts)
    joined: list[Json] = []
    for kind, run in groupby(parts, type):
        alike = list(run)
        joined += [{"type": "text", "text": "\n".join(alike)}] if kind is str else alike
    return joined


def with_images_moved(messages: list[Json]) -> list[Json]:
    """Move the images in tool results to a user's message, since servers take them only there."""
    moved: list[Json] = []
    for are_results, run in groupby(messages, lambda each: each["role"] == "tool"):
        images: list[Json] = []
        for message in run:
            if are_results and type(parts := message.get("content")) is list:
                images += [each for each in parts if "text" not in each]
                text = "\n".join(each["text"] for each in parts if "text" in each)
                moved.append(message | {"content": text})
            else:
                moved.append(message)
        if images:
            content = _joined(["The images in those results:", *images])
            moved.append({"role": "user", "content": content})
    return moved


def function_tool(tool: Json, schema_field: str) -> Json:
    """Return the common form of a tool whose name, description and schema are side by side."""
    function = {
        "name": required(tool, "name", str),
        "description": optional(tool, "description", str),
        "parameters": optional(tool, schema_field, dict) or {"type": "object", "properties": {}},
        "strict": optional(tool, "strict", bool) or None,
    }
    return {"type": "function", "function": without_nulls(function)}


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def sampling_in(body: Json) -> Json:
    """Return the fields for sampling, which mean the same in each API that has them."""
    return {name: value for name, value in body.items() if name in _SAMPLING or name == "stop"}


def new_call(
    body: Json, messages: list[Json], tools: list[Json], limit_field: str, fields: Json
) -> ModelCall:
    """Check what is left of a request, and return its call. `limit_field` bounds the reply."""
    if not messages:
        raise CallFailed("the request has no messages")
    if (limit := optional(body, limit_field, int)) is not None and limit < 1:
        raise CallFailed(f"{limit_field} must be at least 1")
    check_numbers(fields := without_nulls(fields))
    for name in fields.keys() & _CHECKED.keys():
        optional(fields, name, _CHECKED[name])
    if stop := fields.pop("stop", None):
        fields["stop"] = stop = stop if type(stop) is list else [stop]
        if not all(type(each) is str and each for each in stop):
            raise CallFailed("each stop sequence must be a string that is not empty")
    match choice := fields.pop("tool_choice", "auto"):
        case "auto":
            pass
        case "none" | "required" | {"type": "function", "function": {"name": str()}} if tools:
            fields["tool_choice"] = choice
        case _ if choice != "none":
            raise unsupported("tool_choice" if tools else "tool_choice, with no tools,", choice)
    if not tools:  # servers refuse it then, and Codex sends it
        fields.pop("parallel_tool_calls", None)
    stream = bool(optional(body, "stream", bool))
    return ModelCall(messages, tools, limit, fields, stream, body=body)
