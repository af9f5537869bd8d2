"""Keeps the requests and tokens of any minute within stated limits."""

import math
import re
import threading
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Any, ClassVar

import anyio

from rollout_transports.errors import ProtocolError, how_to_set

from ..episodes.policy import CannotPlay
from .slots import Slots

_MINUTE = 60.0
_POLL = 0.02  # only the first in the queue polls, and any event loop's reply may make room for it
_FIRST_REPLY = 1024  # tokens, held for a reply of unbounded length until one has been seen
_TEMPLATE = 128  # tokens, for what a chat template adds
_IMAGE = 2048  # tokens
_IMAGE_URL = re.compile(rb'"data:image/[^"]*"')
_SETTING = how_to_set("tokens_per_minute", "tokens_per_minute=")
_LIMIT_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")


@dataclass
class Reservation:
    """One request's part of the limits. It is given back unless the server `may_have_seen` it."""

    tokens: int
    max_tokens: int | None
    may_have_seen: bool = False
    usage: Mapping[str, int] | None = None


class Rates:
    """Counts each request from when it is sent until a minute after it has ended.

    The server sees it at some moment between those two, so no minute on the server's clock has too
    many. Its tokens count as the most that it can use, and then as what its reply reports.
    """

    is_in_actor: ClassVar[bool] = False
    """Whether this process is one of Ray's actors, which cannot count each other's requests."""

    def __init__(self, requests: int | None, tokens: int | None) -> None:
        self.is_limited = bool(requests or tokens)
        self._most_requests, self._most_tokens = requests or math.inf, tokens or math.inf
        self._requests = self._tokens = 0
        self._ended: deque[tuple[float, int]] = deque()
        self._longest_reply: int | None = None
        self._queue, self._lock = Slots(1), threading.Lock()

    @asynccontextmanager
    async def reserve(
        self, body: Mapping[str, Any], encoded: bytes, *, first: bool, counts_max_tokens: bool
    ) -> AsyncIterator[Reservation]:
        """Wait until a request may be sent, behind the others unless it is to go `first`.

        With `counts_max_tokens`, a reply counts as its `max_tokens`, however short it is. Raises
        `ProtocolError` if the request alone is over the limit, and `CannotPlay` in an actor.
        """
        if self.is_in_actor:
            raise CannotPlay(
                "Ray's actors cannot keep to requests_per_minute or tokens_per_minute together. "
                "Give a run or collect the model policy itself, and not a function that calls it, "
                "so that it stays in the driver; or leave out Ray or those limits"
            )
        most = next((body[each] for each in _LIMIT_FIELDS if type(body.get(each)) is int), None)
        prompt = self._most_in_prompt(body, encoded, most or 0)
        await self._queue.acquire(first=first)
        try:
            while not (reservation := self._try_to_reserve(prompt, most)):
                await anyio.sleep(_POLL)
        finally:
            self._queue.release()
        try:
            yield reservation
        finally:
            self._settle(reservation, counts_max_tokens)

    def _most_in_prompt(self, body: Mapping[str, Any], encoded: bytes, max_tokens: int) -> int:
        if self._most_tokens == math.inf:
            return 0
        if type(body.get("prompt")) is list:
            likely = most = len(body["prompt"])
        else:  # a token has about four bytes, and at least one
            text, images = _IMAGE_URL.subn(b"", encoded)
            likely, most = len(text) // 4, len(text) + _TEMPLATE + images * _IMAGE
        if likely + max_tokens > self._most_tokens:
            raise ProtocolError(
                f"a prompt of about {likely:,} tokens and a reply of up to {max_tokens:,} do not "
                f"fit in {self._most_tokens:,} tokens a minute; set a lower max_tokens, or "
                f"raise {_SETTING}"
            )
        return most

    def _try_to_reserve(self, prompt: int, max_tokens: int | None) -> Reservation | None:
        reply = max_tokens or self._longest_reply or _FIRST_REPLY
        tokens = int(min(prompt + reply, self._most_tokens))
        with self._lock:
            while self._ended and self._ended[0][0] < monotonic() - _MINUTE:
                self._requests -= 1
                self._tokens -= self._ended.popleft()[1]
            if self._requests >= self._most_requests or self._tokens + tokens > self._most_tokens:
                return None
            self._requests += 1
            self._tokens += tokens
        return Reservation(tokens, max_tokens)

    def _settle(self, reservation: Reservation, counts_max_tokens: bool) -> None:
        tokens, usage = reservation.tokens, reservation.usage
        if usage and usage["prompt"]:
            self._longest_reply = max(self._longest_reply or 1, usage["completion"])
            at_least = (counts_max_tokens and reservation.max_tokens) or 0
            tokens = usage["prompt"] + max(usage["completion"], at_least)
        with self._lock:
            self._tokens -= reservation.tokens
            if reservation.may_have_seen:
                self._tokens += tokens
                self._ended.append((monotonic(), tokens))
            else:
                self._requests -= 1
