"""What the replies of all the APIs are made of, and how they are known when they come back."""

import json
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from pydantic_core import to_json

from rollout_transports.messages import encode

from ...episodes.episode import Turn
from ..budget import token_counts
from ..completion import SENT_BACK, TOKEN_LOGPROBS, read_body
from .call import CallFailed
from .reading import Json

CONTEXT_FULL = "context_length_exceeded"
"""The `code` of a `CallFailed` for a chat that has outgrown the model's context."""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def finish_of(turn: Turn) -> str:
    """Return the turn's finish reason, as one of the four that Chat Completions has."""
    if turn.finish_reason in ("length", "budget"):
        return "length"
    if turn.finish_reason == "content_filter":
        return "content_filter"
    return "tool_calls" if turn.tool_calls else "stop"


def usage_of(turn: Turn) -> tuple[int, int, int, int]:
    """Return the counts of prompt, completion, cached and reasoning tokens."""
    usage = turn.usage or {}
    return *token_counts(turn), usage.get("cached", 0), usage.get("reasoning", 0)


def reasoning_of(turn: Turn) -> Json:
    """Return the fields of the turn's message that hold its reasoning, as text or encrypted."""
    text = turn.reasoning if isinstance(turn.reasoning, str) else ""
    return {**({"reasoning_content": text} if text else {}), **turn.extra.get(SENT_BACK, {})}


def calls_of(turn: Turn) -> list[Json]:
    """Return the turn's tool calls, each with every field that clients require."""
    calls = []
    for call in turn.tool_calls:
        given = call["function"] if isinstance(call.get("function"), dict) else {}
        function = {name: _as_utf8(given.get(name)) for name in ("name", "arguments")}
        calls.append({**call, "id": str(call["id"]), "type": "function", "function": function})
    return calls


def _as_utf8(value: Any) -> str:
    """Return the value as text, with any lone surrogate written as a JSON escape."""
    return str(value or "").encode(errors="backslashreplace").decode()


def input_of(arguments: str) -> Json:
    """Return a call's arguments as an object, even if the model wrote something else."""
    with suppress(ValueError):
        value = read_body(arguments.encode(errors="replace") or b"{}")
        encode(value)  # which fails for a number such as 1e999
        if isinstance(value, dict):
            return value
    return {"INVALID_JSON": arguments}


def logprobs_of(turn: Turn) -> list[Json] | None:
    """Return each token of the reply with its logprob, or `None` if the server gave none."""

    def entry(given: Json) -> Json:
        token, logprob = str(given.get("token") or ""), given.get("logprob")
        encoded = given.get("bytes") or list(token.encode())
        return {"token": token, "logprob": -9999 if logprob is None else logprob, "bytes": encoded}

    if TOKEN_LOGPROBS not in turn.extra:
        return None
    return [
        entry(each) | {"top_logprobs": list(map(entry, each.get("top_logprobs") or ()))}
        for each in read_body(turn.extra[TOKEN_LOGPROBS])
    ]


def named_events(events: Iterable[Json]) -> bytes:
    """Return server-sent events, each named for its `type`."""
    # In ASCII, since some clients read a stream as Latin-1, or end a line at U+2028.
    return b"".join(
        b"event: %b\ndata: %b\n\n" % (each["type"].encode(), to_json(each, ensure_ascii=True))
        for each in events
    )


def openai_error(failure: CallFailed) -> bytes:
    message = str(failure)
    if failure.code == CONTEXT_FULL:  # LiteLLM and LangChain go by these words
        message = f"This model's maximum context length is exceeded: {message}"
    kind = "server_error" if failure.status >= 500 else "invalid_request_error"
    error = {"message": message, "type": kind, "param": None, "code": failure.code}
    return encode({"error": error})


class SentReplies:
    """The parts of an episode's replies that their API cannot carry, to be put back in the chat.

    These are the exact text of a call's arguments, and what a provider wants back with a reply.
    Nothing is put back in a part that the agent has changed.
    """

    def __init__(self) -> None:
        self._calls: dict[str, tuple[Json, Json]] = {}
        self._reasoning: dict[str, Json] = {}

    def keep_reasoning(self, fields: Json) -> str:
        """Return the key that stands for these fields of a message in the reply."""
        self._reasoning[key := new_id("rs_")] = fields
        return key

    def reasoning(self, key: str | None, text: str) -> Json:
        """Return the fields of a message for reasoning that came back with this key."""
        kept = self._reasoning.get(key or "")
        if kept is not None and text in ("", kept.get("reasoning_content")):
            return kept
        return {"reasoning_content": text} if text else {}

    def keep_call(self, call: Json, withheld: Json) -> None:
        """Keep a call, with the fields of its message that the agent is not shown."""
        self._calls[call["id"]] = call, withheld

    def add_call(
        self, message: Json, call_id: str, name: str, given: Any, shown: Callable[[str], Any]
    ) -> None:
        """Add a call that came back to its message. `shown` makes arguments into what is given."""
        call, withheld = self._calls.get(call_id, ({}, {}))
        function = call.get("function")
        if function and function["name"] == name and shown(function["arguments"]) == given:
            message |= withheld
        else:
            arguments = given if type(given) is str else json.dumps(given, ensure_ascii=False)
            function = {"name": name, "arguments": arguments}
            call = {"id": call_id, "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(call)
