"""Message formats: each turns a request into bytes, and bytes into a reply or a typed error."""

import copy
import json
import math
import re
from functools import cached_property
from typing import Any

from . import hosting
from .errors import WrongWire
from .messages import Kind, Reply, StepResult, decode, decode_any, encode, invalid_reply
from .wire.replies import Reader, as_object, server_error, with_reward
from .wire.shape import Wire, nested, stated, wire_hint

SESSION_ENDING_CODES = ("SESSION_ERROR", "FACTORY_ERROR", hosting.CRASHED, hosting.UNAUTHORIZED)
_PLAY_KINDS: tuple[Kind, ...] = ("reset", "step")
_DICT_KINDS = ("state", "mcp", "fork", "get", "files")
_RESET_LABEL = re.compile(r"reset([_-]?(result|response|reply|ok|ack))?", re.IGNORECASE)
_ENVELOPE_KEYS = frozenset({"observation", "reward", "done", "metadata", "truncated"})


class Dialect:
    """OpenEnv's standard message format. Subclass it for a server that no `Wire` describes.

    `kind` is `"reset"`, `"step"` or `"state"`. One instance serves all of a pool's sessions.
    """

    wire = Wire()
    """Where the parts of an HTTP request go. Replies are read by `parse` alone."""
    goodbye: bytes | None = b'{"type":"close"}'
    """The frame that ends a session. With none, the socket is just closed."""
    refuses_when_full = True
    """Whether to ask a new socket for its state, which shows that the server has let it in."""
    saw_custom_frames = False
    """Whether a reply was not in OpenEnv's format, while the shape of an action is not stated."""
    summary_bytes = 0
    """If a reply begins with a summary of itself, its size. A replay then compares only that."""
    _guesses_actions = False
    _standard_kinds: frozenset[Kind] = frozenset()
    """The kinds of request that have been answered with OpenEnv's own frames."""

    def frame(self, kind: Kind, body: bytes) -> bytes:
        """Return the WebSocket frame for a request whose action or arguments are in `body`."""
        if kind == "step":
            return b'{"type":"step","data":%b}' % body
        if kind == "state":
            return b'{"type":"state"}'
        return b'{"type":"%b","data":%b}' % (kind.encode(), body)

    def parse(self, kind: Kind, raw: bytes) -> Reply:
        """Return a `StepResult` whose observation is a dict, or for a state request a dict.

        Raises `EnvError` for the server's own error, and `ProtocolError` for what is no reply.
        """
        message = decode(raw)
        data = message.get("data")
        # A standard frame, which is nearly all traffic, is read here without the general reader.
        if message.get("type") == "observation" and type(data) is dict and kind not in _DICT_KINDS:
            observed = data.get("observation")
            reward, done = data.get("reward"), data.get("done")
            if type(reward) is not float and isinstance(reward, dict | list):
                if hosting.READ not in message:
                    return self._parse_frame(kind, message)
                reward = None  # its parts are in the metadata too
            if (
                type(observed) is dict
                and type(done) is bool
                and ((len(data) == 3 and "reward" in data) or data.keys() <= _ENVELOPE_KEYS)
                and (
                    ("reward" not in observed and (reward is not None or "done" not in observed))
                    or hosting.READ in message
                )
            ):
                if kind not in self._standard_kinds:
                    self._standard_kinds = self._standard_kinds | {kind}
                metadata = data.get("metadata") or observed.get("metadata")
                result = StepResult(
                    observed, reward, done, metadata if type(metadata) is dict else {}
                )
                if len(data) > 3 and data.get("truncated") is True:
                    result.done = result.truncated = True
                is_ready = reward is None or (type(reward) is float and math.isfinite(reward))
                return result if is_ready else with_reward(result, reward)
        return self._parse_frame(kind, message)

    def continues(self, first: StepResult, before: StepResult, after: StepResult) -> bool:
        """Return whether, over HTTP, `after` is from the same episode as `first` and `before`."""
        return True

    def recognises(self, first: Any) -> bool:
        """Return whether this first observation proves that a server speaks this dialect."""
        return False

    def for_http(self) -> "Dialect":
        """Return the dialect to use if the server turns out to have no WebSocket."""
        return self._http_bodies if type(self) in (Dialect, StatedFrames) else self

    def guessing_actions(self) -> "Dialect":
        """Return a copy that sends an action under `data` even to a server with custom frames."""
        copied = copy.copy(self)
        copied._guesses_actions = True
        return copied

    @property
    def known_wire(self) -> dict[str, str]:
        """The stated and the learned settings of a `Wire`. Empty for OpenEnv's own frames."""
        return stated(self.wire) | self._reader.learned

    @property
    def is_standard(self) -> bool:
        """Whether requests are written exactly as OpenEnv's own client writes them."""
        if type(self) not in (Dialect, StatedFrames):
            return False
        return all(self.frame(kind, b"{}") == Dialect().frame(kind, b"{}") for kind in _PLAY_KINDS)

    @cached_property
    def _http_bodies(self) -> "Dialect":
        return HttpBodies(self.wire)  # one for all replicas, so that their replies must agree

    @cached_property
    def _reader(self) -> Reader:
        return Reader(self.wire)

    def _parse_frame(self, kind: Kind, message: dict[str, Any]) -> Reply:
        label, data = message.get(self.wire.label or "type"), message.get("data")
        body = data if type(data) is dict and not message.keys() & _ENVELOPE_KEYS else message
        wrapped = body is not message
        if label == "error" or (message.get("error") and message.keys() <= {"error", "code"}):
            raise server_error(body)
        if kind in ("step", "state") and _RESET_LABEL.fullmatch(str(label)):
            raise WrongWire(
                f"a {kind} request was answered with a reset, so this server sends frames unasked, "
                "and its replies cannot be matched; if it has HTTP routes, add --transport http"
            )
        if kind in _DICT_KINDS:
            fits = kind in str(label) or (kind == "state" and label is None and not wrapped)
        else:
            fits = not any(word in str(label) for word in ("state", "mcp")) or "reward" in message
        if not fits:
            raise invalid_reply(f"is of the wrong type for a {kind} request")
        if not wrapped and "data" in message and len(message) <= 2:
            raise invalid_reply("has no 'data' object")
        if kind in _DICT_KINDS:
            return body
        is_standard = wrapped and label == "observation"
        if (wrapped and body.keys() <= {"reward"}) or (
            kind in self._standard_kinds
            and not (is_standard and {"observation", "done"} <= body.keys())
        ):
            raise invalid_reply("needs an 'observation' object and a true or false 'done'")
        self.saw_custom_frames |= not (is_standard or self.wire.action or self.wire.action_key)
        if self.saw_custom_frames and kind == "step" and not self._guesses_actions:
            raise unknown_action("its frames are not OpenEnv's")
        return self._reader.read(kind, body)


class StatedFrames(Dialect):
    """WebSocket frames in the format that a `Wire` describes."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.refuses_when_full = wire.state_route != "none" and self.is_standard
        if not self.is_standard:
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
    """The bodies of HTTP replies, which unlike frames have no field that names their kind."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire

    def parse(self, kind: Kind, raw: bytes) -> Reply:
        reply = decode_any(raw)
        return as_object(kind, reply) if kind == "state" else self._reader.read(kind, reply)


def unknown_action(why: str) -> WrongWire:
    """Return the error for a server whose shape of action is neither declared nor stated."""
    return WrongWire(
        f"the server does not say how it takes an action ({why}), and it may play its default for "
        f"one of the wrong shape. State it with {wire_hint('action', 'bare', 'wrapped')}; "
        "`rollout check URL --action JSON` tries each shape, and prints the flags"
    )
