"""Finds which earlier turn each call of a harness's agent continues.

A client changes a reply that it sends back: it may null, strip or split the text, write the
arguments anew and drop the reasoning. Such a message is still that reply, and an edited one is not.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from rollout_envs.adapters.model_text import split_reasoning

from ..episodes.episode import Turn
from ..models.completion import STOP_SEQUENCE
from .chat import Message
from .prefix_tree import PrefixTree

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class Conversations:
    """The turns of one episode, by the chat that each has if its reply is added."""

    def __init__(self) -> None:
        self._tree = PrefixTree[tuple[Turn, Message]]()
        self._unread: list[Turn] = []
        self._meanings: dict[str, int] = {}
        self._read: dict[int, tuple[int, str, Message]] = {}
        """By a message's `id`: its meaning, its reasoning, and itself to keep the `id` its own."""

    def add(self, turn: Turn) -> None:
        self._unread.append(turn)  # so that it costs nothing if nobody asks

    def continued_by(self, chat: Sequence[Message], tools: Sequence[Any] | None) -> Turn | None:
        """Return the latest turn whose chat and reply begin this chat, under any given `tools`."""
        for turn in self._unread:
            for reply in replies_of(turn):
                self._tree.add([*map(self._meaning_of, [*turn.messages, reply])], (turn, reply))
        self._unread.clear()
        for found in self._tree.prefixes_of([*map(self._meaning_of, chat)]):
            scored = [
                (likeness, at, turn)
                for at, (turn, reply) in enumerate(found)
                if tools is None or list(turn.tools) == list(tools)
                if (likeness := self._likeness([*turn.messages, reply], chat))
            ]
            if scored:
                return max(scored)[-1]
        return None

    def _meaning_of(self, message: Message) -> int:
        """Return a number that is the same for messages that differ only in form or reasoning."""
        if id(message) not in self._read:
            said, thought = message.get("content") or "", reasoning_in(message)
            if message.get("role") == "assistant" and isinstance(said, str):
                within, said = split_reasoning(said)
                said, thought = said.strip(), within or thought
            calls = [*map(call_meaning, message.get("tool_calls") or ())]
            key = repr([said, calls, message.get("role"), message.get("tool_call_id")])
            number = self._meanings.setdefault(key, len(self._meanings))
            self._read[id(message)] = number, thought, message
        return self._read[id(message)][0]

    def _likeness(self, known: Sequence[Message], chat: Sequence[Message]) -> tuple[int, ...]:
        """Rank how closely a chat repeats a known one, which tells two like samples apart.

        The rank is empty if some reasoning was edited, and not just dropped.
        """
        other_ids = dropped = other_texts = 0
        for one, other in zip(known, chat, strict=False):
            if one is other:
                continue
            was, now = self._read[id(one)][1], self._read[id(other)][1]
            if now not in ("", was):
                return ()
            other_ids += _ids_in(one) != _ids_in(other)
            dropped += was != now
            other_texts += one.get("content") != other.get("content")
        return -other_ids, -dropped, -other_texts


class PlacedCall(NamedTuple):
    """A harness's turn, the `parent` whose chat and reply it continues, and its `chat`'s number."""

    turn: Turn
    parent: Turn | None
    chat: int


def place_calls(turns: Iterable[Turn]) -> Iterator[PlacedCall]:
    """Yield each of a harness's turns with its chat. Chats are numbered from 1 as they begin.

    A chat goes on while a call continues its last reply with the same tools. So a side call, a
    second sample and a rewritten history each begin another.
    """
    conversations, numbers, ending_on = Conversations(), count(1), dict[int, int]()
    for turn in (each for each in turns if each.by_harness):
        parent = conversations.continued_by(turn.messages, None)
        chat = ending_on.pop(id(parent), None) if parent and parent.tools == turn.tools else None
        ending_on[id(turn)] = chat = chat or next(numbers)
        conversations.add(turn)
        yield PlacedCall(turn, parent, chat)


def without_empty_fields(message: Message) -> Message:
    """Return a message without the null and empty fields that SDKs add. It always has content."""
    filled = {key: each for key, each in message.items() if each}
    return filled | {"content": message.get("content") or ""}


def reasoning_in(message: Message) -> str:
    """Return the reasoning in a message's own field for it, under any of its names."""
    for name in _REASONING_FIELDS:
        if (text := message.get(name)) and isinstance(text, str):
            return text.strip()
    return ""


def call_meaning(call: Any) -> str:
    """Return a text that is the same for tool calls that differ only in their id and their form."""
    match call:
        case {"function": {"name": name, "arguments": given}}:
            with suppress(ValueError, RecursionError, TypeError):
                text = given if isinstance(given, str) else json.dumps(given)
                parsed = json.loads(text or "{}", strict=False, parse_float=_number)
                given = json.dumps(parsed, sort_keys=True)
            return f"{name} {given}"
    return repr(call)


def _number(text: str) -> float:
    """Read 1.0 as 1, which is how JavaScript writes it back."""
    return int(number) if (number := float(text)).is_integer() else number


def _ids_in(message: Message) -> list[Any]:
    return [each.get("id") for each in message.get("tool_calls") or ()]


def replies_of(turn: Turn) -> Iterator[Message]:
    """Yield a turn as a message, and again with its stop string, which an agent may put back."""
    reply = {"role": "assistant", "content": turn.text, "tool_calls": turn.tool_calls}
    reply["reasoning"] = turn.reasoning
    yield reply
    if stop := turn.extra.get(STOP_SEQUENCE):
        yield reply | {"content": turn.text + stop}
