"""Lets an agent take replayed turns as its own, if it would have sent the very same requests."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rollout_transports.redaction import REDACTED

from ..episodes.episode import Episode, Turn
from ..episodes.prefix import REPLAYED
from .chat import ChatBuilder, ChatRequest, Message


def own_requests(chats: ChatBuilder, episode: Episode) -> Iterator[tuple[ChatRequest, Turn]]:
    """Yield each replayed turn that `chats` would have asked for, with its request built again.

    The caller gives the turn that request's chat, which the next request extends.
    """
    so_far = replace(episode, steps=[], turns=[])
    for turn in episode.turns:
        so_far.steps += episode.steps[len(so_far.steps) : turn.step]
        if REPLAYED in turn.extra and not turn.by_harness and _opens_alike(chats, turn):
            request = chats.next_request(so_far)
            if not _match(request, turn):
                return
            yield request, turn
        so_far.turns.append(turn)


def _opens_alike(chats: ChatBuilder, turn: Turn) -> bool:
    """Return whether the turn had the agent's opening, whose end may hold an observation too."""
    return len(turn.messages) >= len(chats.opening) and all(
        own["role"] == stored["role"] and _fits(_text(stored), _text(own), own["role"] == "user")
        for own, stored in zip(chats.opening, turn.messages, strict=False)
    )


def _match(request: ChatRequest, turn: Turn) -> bool:
    """Return whether the request is the turn's, and give it any volatile values that it had."""
    chat, stored = request.chat, turn.messages
    if len(chat) != len(stored):
        return False
    for at in range(len(chat) - len(request.added or chat), len(chat)):
        if chat[at] == stored[at] or _fits(stored[at], chat[at]):
            continue
        role = chat[at]["role"]
        if turn.extra[REPLAYED] or role != stored[at]["role"] or role not in ("user", "tool"):
            return False
        if REDACTED not in _text(stored[at]) or REDACTED in _text(chat[at]):
            chat[at]["content"] = stored[at]["content"]  # in place, as `chat.body` has it too
    return True


def _fits(stored: Any, own: Any, may_go_on: bool = False) -> bool:
    """Return whether `stored` is `own` without its secrets."""
    if isinstance(stored, dict) and isinstance(own, dict):
        return stored.keys() == own.keys() and all(_fits(stored[key], own[key]) for key in own)
    if isinstance(stored, list) and isinstance(own, list):
        return len(stored) == len(own) and all(map(_fits, stored, own))
    if not (isinstance(stored, str) and isinstance(own, str)):
        return bool(stored == own)
    if may_go_on:
        start = stored.partition(REDACTED)[0]
        return start.startswith(own) or (start != stored and own.startswith(start))
    *parts, end = map(re.escape, stored.split(REDACTED))
    # Each group is atomic, so that a text with many asterisks takes no longer than another.
    pattern = "".join([*parts[:1], *(f"(?>.*?{each})" for each in parts[1:]), ".*", end])
    return stored == own or bool(parts and re.fullmatch(pattern, own, re.DOTALL))


def _text(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else str(content[0].get("text", ""))
