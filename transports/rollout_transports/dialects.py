"""Wire formats: a request to bytes, and bytes to a reply or a typed error."""

import json
import math
import re
from functools import cached_property
from typing import Any

from . import hosting
from .errors import WrongWire
from .messages import Kind, Reply, StepResult, decode, decode_any, encode, not_the_protocol
from .wire.replies import (
    as_object,
    both_places,
    read_result,
    rival_reward,
    server_error,
    with_reward,
)
from .wire.shape import Wire, how_to_state, nested

SESSION_ENDING_CODES = ("SESSION_ERROR", "FACTORY_ERROR", hosting.CRASHED)
OWN_FRAMES = (
    "the server's frames are not OpenEnv's, so it may ignore an action sent under "
    "'data'. `rollout check` finds out; then state it with "
    + how_to_state("action", "wrapped", "bare")
)
_SENT: tuple[Kind, ...] = ("reset", "step")
_NO_RESULTS = ("state", "mcp", "fork", "get")
_RESET = re.compile(r"reset([_-]?(result|response|reply|ok|ack))?", re.IGNORECASE)
_AS_SENT = Wire(reward="reward", done="done")
_ENVELOPE = frozenset({"observation", "reward", "done", "metadata", "truncated"})


class Dialect:
    """Standard OpenEnv frames. Subclass it for a server that no `Wire` describes.

    `kind` is `"reset"`, `"step"` or `"state"`. One instance serves all of a pool's sessions.
    """

    wire = Wire()
    """Over HTTP it says where a request's parts go, and `parse` alone reads the reply."""
    goodbye: bytes | None = b'{"type":"close"}'
    """The frame that ends a session. With none, the socket is just closed."""
    refuses_when_full = True
    """Whether to ask a new socket for its state, which shows that the server has let it in."""

    def frame(self, kind: Kind, body: bytes) -> bytes:
        """The WebSocket frame for a request, whose action or arguments are the JSON in `body`."""
        if kind == "step":
            return b'{"type":"step","data":%b}' % body
        if kind == "state":
            return b'{"type":"state"}'
        return b'{"type":"%b","data":%b}' % (kind.encode(), body)

    def parse(self, kind: Kind, raw: bytes) -> Reply:
        """A `StepResult` whose observation is a dict, or for a state a dict.

        Raises `EnvError` for the server's own error, and `ProtocolError` for what is no reply.
        """
        message = decode(raw)
        data = message.get("data")
        if message.get("type") == "observation" and type(data) is dict and kind not in _NO_RESULTS:
            seen, reward, done = data.get("observation"), data.get("reward"), data.get("done")
            if (
                type(seen) is dict
                and type(done) is bool
                and "reward" not in seen
                and ((len(data) == 3 and "reward" in data) or data.keys() <= _ENVELOPE)
                and (type(reward) is not dict if reward is not None else "done" not in seen)
            ):
                metadata = data.get("metadata") or seen.get("metadata")
                result = StepResult(seen, reward, done, metadata if type(metadata) is dict else {})
                if len(data) > 3 and data.get("truncated") is True:
                    result.done = result.truncated = True
                is_ready = reward is None or (type(reward) is float and math.isfinite(reward))
                return result if is_ready else with_reward(result, reward)
        return self._parse_frame(kind, message)

    def continues(self, first: StepResult, before: StepResult, after: StepResult) -> bool:
        """Over HTTP, whether a step's reply is of the same episode as the `first` and the last."""
        return True

    def _recognises(self, first: Any) -> bool:
        """Whether this first observation proves that a server is of this dialect."""
        return False

    @cached_property
    def _for_http(self) -> "Dialect":
        """What reads the replies if the server turns out to have no WebSocket."""
        return HttpBodies(self.wire) if type(self) in (Dialect, StatedFrames) else self

    _caution: str | None = None
    _places: frozenset[bool] = frozenset()

    def _parse_frame(self, kind: Kind, message: dict[str, Any]) -> Reply:
        label, data = message.get(self.wire.label or "type"), message.get("data")
        body = data if type(data) is dict and not message.keys() & _ENVELOPE else message
        wrapped = body is not message
        if label == "error" or (message.get("error") and message.keys() <= {"error", "code"}):
            raise server_error(body)
        if kind in ("step", "state") and _RESET.fullmatch(str(label)):
            raise WrongWire(
                f"a {kind} request was answered with a reset, so this server sends frames unasked, "
                "and its replies cannot be matched; if it has HTTP routes, add --transport http"
            )
        if kind in _NO_RESULTS:
            fits = kind in str(label) or (kind == "state" and label is None and not wrapped)
        else:
            fits = not any(word in str(label) for word in ("state", "mcp")) or "reward" in message
        if not fits:
            raise not_the_protocol(f"is of the wrong type for a {kind} request")
        if not wrapped and "data" in message and len(message) <= 2:
            raise not_the_protocol("has no 'data' object")
        if kind in _NO_RESULTS:
            return body
        if message.get(hosting.READ) is True and wrapped and not self.wire.reward:
            result = read_result(kind, body, _AS_SENT)
            result.truncated = body.get("truncated") is True
            return result
        if wrapped and body.keys() <= {"reward"}:
            raise not_the_protocol("needs an 'observation' object and a true or false 'done'")
        if not ((wrapped and label == "observation") or self.wire.action or self.wire.action_key):
            self._caution = OWN_FRAMES
        return self._read(kind, body)

    def _read(self, kind: Kind, body: dict[str, Any]) -> StepResult:
        result = read_result(kind, body, self.wire)
        if kind == "step" and not self.wire.reward:
            self._caution = self._caution or rival_reward(result)
            if result.reward is not None and "reward" in body and "reward" in result.observation:
                self._places = self._places | {body["reward"] is None}
                self._caution = self._caution or (both_places() if len(self._places) > 1 else None)
        return result


class StatedFrames(Dialect):
    """WebSocket frames as a `Wire` states them."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.refuses_when_full = wire.state_route != "none" and has_standard_frames(self)
        if not has_standard_frames(self):
            self.goodbye = None  # an unknown frame could be taken for a step

    def frame(self, kind: Kind, body: bytes) -> bytes:
        wire, fields = self.wire, json.loads(body)
        if kind == "step" and wire.action != "bare":
            fields = nested(wire.action_key or "data", fields)
        elif kind != "step" and kind != "state" and not self._resets_bare():
            fields = {"data": fields}
        label = {wire.label or "type": kind}
        return encode(label | fields | label)

    def parse(self, kind: Kind, raw: bytes) -> Reply:
        return self._parse_frame(kind, decode(raw))

    def _resets_bare(self) -> bool:
        wire = self.wire
        flat = wire.action == "bare" or not (wire.action_key or "data").startswith("data")
        return wire.reset == "bare" if wire.reset else flat


class HttpBodies(Dialect):
    """The bodies of HTTP replies, which have no label."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire

    def parse(self, kind: Kind, raw: bytes) -> Reply:
        reply = as_object(kind, decode_any(raw))
        return reply if kind == "state" else self._read(kind, reply)


def has_standard_frames(dialect: Dialect) -> bool:
    if type(dialect) not in (Dialect, StatedFrames):
        return False
    return all(dialect.frame(kind, b"{}") == Dialect().frame(kind, b"{}") for kind in _SENT)


def for_http(dialect: Dialect) -> Dialect:
    return dialect._for_http


def caution_of(dialect: Dialect) -> str | None:
    """Why its reading of the replies so far may be wrong."""
    return dialect._caution


def recognises(dialect: Dialect, first: Any) -> bool:
    return dialect._recognises(first)
