"""A stored episode as text to read, for the page and the terminal alike.

It has a section for the reset and each step. A section's `parts` are pairs of a kind and a text.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rollout_envs.adapters.model_text import split_reasoning
from rollout_transports.errors import UsageError

from ..agents.presenter import take_images
from ..agents.turn import with_new_messages
from ..store.format import Row
from ..store.rows import to_episode
from .wording import compact

Part = tuple[str, str]
Section = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant")
IMAGE = "image"
"""The kind of a part whose text is a data URL."""
RAW = "raw observation"
"""The kind of an observation that the next prompt also shows."""


class Transcript:
    """An episode's sections, numbered from 0 for the reset. A last turn may follow the steps.

    Texts are cut to `longest` characters, and images over `largest_image` are left out.
    """

    def __init__(self, row: Row, longest: int, largest_image: float) -> None:
        self._row, self._longest, self._largest_image = row, longest, largest_image
        self._chat: defaultdict[int, list[Part]] = defaultdict(list)
        with suppress(UsageError, TypeError, AttributeError):  # if damaged, show only the steps
            self._read_turns()
        has_last = row.last_decision is not None or len(row.steps) in self._chat
        self.numbers = range(row.first is None, len(row.steps) + 1 + has_last)

    def section(self, number: int) -> Section:
        row = self._row
        if number == 0:
            title, step = "Reset", row.first or {}
        elif number <= len(row.steps):
            title, step = f"Step {number}", row.steps[number - 1]
        else:
            last = row.last_decision or {}
            title = "Last turn, which was not played" if row.answer is None else "Answer"
            step = {**last, "decision": last}
        parts = [*(self._chat.get(number - 1) or _decision_parts(step))]
        if step.get("action") is not None:
            parts.append(("action", _readable(step["action"])))
        if (seen := step.get("observation")) is not None:
            text, images = take_images(_readable(seen), seen)
            following = {text for _, text in self._chat.get(number, ())}
            parts.append((RAW if number in self._chat else "observation", text))
            parts += [(IMAGE, each) for each in images if each not in following]
        if step.get("metadata"):
            parts.append(("metadata", _readable(step["metadata"])))
        section: Section = {"title": title, "parts": list(map(self._bounded, parts))}
        if isinstance(reward := step.get("reward"), int | float):
            section["reward"] = clip(str(round(reward, 6)), self._longest)
        return section

    def _read_turns(self) -> None:
        for turn, new_messages in with_new_messages(
            to_episode(self._row).turns if self._row.turns else ()
        ):
            parts = self._chat[turn.step]
            if turn.step == 0 and not parts and self._row.tools:
                parts.append(("tools", json.dumps(self._row.tools, ensure_ascii=False, indent=1)))
            for message in (
                turn.messages if new_messages is None else new_messages[1:]
            ):  # [0] is the last reply
                parts += _message_parts(message)
            parts += _reply_parts(turn.text, turn.reasoning, turn.tool_calls)
            if turn.error and turn.tries_left:
                parts.append(("refused", compact(turn.error)))

    def _bounded(self, part: Part) -> Part:
        kind, text = part
        if kind != IMAGE:
            return kind, clip(text, self._longest)
        return part if len(text) <= self._largest_image else ("note", "An image is left out.")


def _message_parts(message: dict[str, Any]) -> Iterator[Part]:
    """Yield the parts of a message that was sent to the model."""
    role, content = compact(message.get("role")), message.get("content")
    role = "tool result" if role == "tool" else role if role in _ROLES else "message"
    for part in content if isinstance(content, list) else [content] * bool(content):
        match part:
            case {"image_url": {"url": str(url)}} if images := take_images("", url)[1]:
                yield IMAGE, images[0]
            case {"text": str(text)}:
                yield role, text
            case _:
                yield role, compact(part)
    yield from _reply_parts("", None, message.get("tool_calls"))


def _decision_parts(step: dict[str, Any]) -> Iterator[Part]:
    """Yield the model's reply from a step's decision, for a policy that kept no turns."""
    match step:
        case {"decision": {"info": dict(info)}}:
            yield from _reply_parts(info.get("text"), info.get("reasoning"), info.get("tool_calls"))


def _reply_parts(text: Any, reasoning: Any, calls: Any) -> Iterator[Part]:
    """Yield the parts of a model's reply."""
    within, rest = split_reasoning(compact(text or ""))
    for thought in dict.fromkeys([compact(reasoning or "").strip(), within.strip()]):
        if thought:
            yield "reasoning", thought
    if rest.strip():
        yield "model", rest.strip()
    for call in calls if isinstance(calls, list | tuple) else ():
        match call:
            case {"function": {"name": name, "arguments": arguments}}:
                yield "tool call", f"{compact(name)}({compact(arguments)})"
            case _:
                yield "tool call", compact(call)


def _readable(value: Any) -> str:
    """Return a line for each field, with text as it was written and not as JSON escapes it."""
    if isinstance(value, dict) and value:
        fields = ((key, each) for key, each in value.items() if (key, each) != ("metadata", {}))
        return "\n".join(f"{key}: {compact(each)}" for key, each in fields)
    return compact(value)


def clip(text: str, longest: int) -> str:
    """Cut the middle out of a text that is over `longest` characters."""
    if len(text) <= longest:
        return text
    half = longest // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"
