"""Feeds a link damaged bytes, in place of a socket. Only a reply or a typed error may come out."""

import json

from websockets.frames import Frame, Opcode

from rollout import Endpoint, ProtocolError, RolloutError, StepResult, Wire
from rollout.pool.journal import digests
from rollout_envs.codesensei import CodeSenseiDialect
from rollout_transports.dialects import Dialect, HttpBodies
from rollout_transports.link import LinkSettings
from rollout_transports.websocket import WebSocketLink

_SEEDS = [
    {
        "type": "observation",
        "data": {"observation": {"a": [1], "metadata": {}}, "reward": 1, "done": False},
    },
    {"type": "state", "data": {"episode_id": None, "step_count": 0}},
    {
        "type": "error",
        "data": {
            "message": "m",
            "code": "VALIDATION_ERROR",
            "errors": [{"loc": ["a"], "msg": "m"}],
        },
    },
    {
        "type": "error",
        "data": {"code": "CAPACITY_REACHED", "active_sessions": 1, "max_sessions": 1},
    },
    {"observation": {"a": 1}, "reward": None, "done": True, "metadata": {"b": 2}},
    {"type": "step", "session_id": "s", "reward": 0.5, "done": False, "error": "e"},
]
_ODD = [
    None,
    True,
    -1,
    10**400,
    1e308,
    float("nan"),
    "",
    "error",
    "\ud800",
    "x" * 300,
    [],
    [[]],
    {},
    {"": {}},
]
_ENDPOINT, _BUFFER = Endpoint("127.0.0.1:1"), memoryview(bytearray(2**16))


class _Transport:
    closed = False

    def get_extra_info(self, name):
        return None

    def is_closing(self):
        return self.closed

    def abort(self):
        self.closed = True

    def set_protocol(self, protocol):
        pass

    def write(self, data):
        assert not self.closed


def _reshaped(value, draw):
    if draw.random() < 0.08:
        return draw.choice(_ODD + _SEEDS)
    if isinstance(value, dict):
        return {key: _reshaped(item, draw) for key, item in value.items() if draw.random() > 0.03}
    return [_reshaped(item, draw) for item in value] if isinstance(value, list) else value


def _damaged(data, draw):
    data = bytearray(data)
    for _ in range(draw.choice([0, 0, 0, 1, 3])):
        at = draw.randrange(draw.choice([4, len(data) + 1]))
        data[at : at + draw.randrange(3)] = draw.randbytes(draw.randrange(3))
    return bytes(data)


def _framed(message, draw):
    at = draw.randrange(len(message) + 1)
    whole = [Frame(Opcode.TEXT, message)]
    split = [Frame(Opcode.TEXT, message[:at], fin=False), Frame(Opcode.CONT, message[at:])]
    frames = draw.choice([whole, whole, split])
    if draw.random() < 0.3:
        extra = Frame(
            draw.choice(list(Opcode)), draw.choice([b"", b"\x03\xe8", b"\x03\xf1", b"\x81\x02"])
        )
        frames.insert(draw.randrange(len(frames) + 1), extra)
    return b"".join(frame.serialize(mask=False) for frame in frames)


def _outcome(settings, kind, reads):
    link, outcomes = WebSocketLink(_ENDPOINT, settings, set(), _BUFFER), []
    link.adopt(transport := _Transport(), b"")
    link.send(kind, b"{}", lambda outcome, raw: outcomes.append(outcome))
    for data in filter(None, reads):
        if not transport.closed:
            _BUFFER[: len(data)] = data
            link.buffer_updated(len(data))
    link.connection_lost(None)
    [outcome] = outcomes
    if isinstance(outcome, StepResult):
        return digests(outcome, ["a.b"])
    assert isinstance(outcome, RolloutError | dict)
    return ProtocolError if isinstance(outcome, ProtocolError) else type(outcome)


def fuzz_once(draw):
    """One case, on a running loop. Returns the type of what came out."""
    message = _damaged(json.dumps(_reshaped(draw.choice(_SEEDS), draw)).encode(), draw)
    wire = _damaged(_framed(message, draw), draw)
    dialect = draw.choice([Dialect(), Dialect(), HttpBodies(Wire()), CodeSenseiDialect()])
    settings = LinkSettings(dialect=dialect, max_reply_bytes=draw.choice([200, 2**20]))
    kind, at = draw.choice(["step", "step", "reset", "state", "mcp"]), draw.randrange(len(wire) + 1)
    outcome = _outcome(settings, kind, [wire])
    # Where the reads fall decides between the shortcut and the core, and must not matter.
    assert _outcome(settings, kind, [wire[:at], wire[at:]]) == outcome, wire
    return outcome if isinstance(outcome, type) else StepResult
