"""The items of the Responses API that both its server's side and its client's side handle."""

from typing import Any

from .reading import Json, image_part, optional, required, unsupported

WITH_LOGPROBS = "message.output_text.logprobs"
"""The entry of `include` that asks for logprobs."""


def read_part(part: Any) -> str | Json:
    """Return the text or the image in a part of a message."""
    match part:
        case {"type": "input_text" | "output_text" | "text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "input_image", "image_url": str(url)}:
            return image_part(url, part.get("detail"))
    raise unsupported("content", part)


def reasoning_text(item: Json) -> str:
    """Return the text of a reasoning item, or its summary if the text is hidden."""
    parts = optional(item, "content", list) or optional(item, "summary", list) or ()
    return "\n\n".join(required(each, "text", str) for each in parts)


def call_item(call: Json) -> Json:
    """Return the item for a tool call of Chat Completions."""
    function = {name: call["function"].get(name) for name in ("name", "arguments")}
    return {"type": "function_call", "call_id": call.get("id"), **function}
