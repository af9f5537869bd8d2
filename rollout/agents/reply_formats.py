"""Reads the reasoning and the tool calls in generated text, as a server's parsers would."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

from rollout_envs.adapters.model_text import split_reasoning

from ..episodes.episode import Turn
from ..models.completion import SENT_BACK

CALL_TAGS = ("<tool_call>", "</tool_call>")
HARMONY_TAGS = ("<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>")

Reader: TypeAlias = Callable[[str], Turn]

_RECIPIENT = re.compile(r"to=functions\.([\w.-]+)")


def read_tagged(text: str) -> Turn:
    """Read the format of Qwen and Hermes, in which each call is JSON between tags."""
    _, answer = split_reasoning(text)
    said, *parts = answer.split(CALL_TAGS[0])
    calls = [_parse_call(part.partition(CALL_TAGS[1])[0]) for part in parts]
    if not calls or None in calls or CALL_TAGS[1] not in parts[-1]:
        return Turn(text=text)
    thought = text[: text.rfind(answer)] if answer in text else ""
    return Turn(text=(thought + said).rstrip(), tool_calls=list(filter(None, calls)))


def read_bare(text: str) -> Turn:
    """Read Llama's format, in which the whole reply is one call."""
    call = _parse_call(text)
    return Turn(tool_calls=[call]) if call else Turn(text=text)


def read_harmony(text: str) -> Turn:
    """Read gpt-oss's format: messages on channels, of which one may be addressed to a function."""
    turn, thoughts = Turn(), []
    for message in text.split("<|end|>"):
        header, found, content = message.partition("<|message|>")
        if name := _RECIPIENT.search(header):
            function = {"name": name[1], "arguments": content}
            turn.tool_calls = [{"type": "function", "function": function}]
            break
        if found and "<|channel|>final" in header:
            turn.text = content
            break
        thoughts.append(content)
    if reasoning := "\n".join(filter(None, thoughts)):
        turn.reasoning, turn.extra = reasoning, {SENT_BACK: {"thinking": reasoning}}
    return turn


READERS = (read_harmony, read_tagged, read_bare)


def _parse_call(text: str) -> dict[str, Any] | None:
    """Return the tool call that a JSON text holds, in OpenAI's format, or `None`."""
    with suppress(ValueError, RecursionError):
        match json.loads(text, strict=False):
            case {"name": str(name), "arguments": given} | {"name": str(name), "parameters": given}:
                arguments = given if type(given) is str else json.dumps(given, ensure_ascii=False)
                return {"type": "function", "function": {"name": name, "arguments": arguments}}
    return None
