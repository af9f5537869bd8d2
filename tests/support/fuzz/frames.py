"""Feeds a link damaged bytes, in place of a socket. Only a reply or a typed error may come out."""

from contextlib import asynccontextmanager

from websockets.frames import Frame, Opcode

from rollout import Endpoint, ProtocolError, RolloutError, StepResult, Wire
from rollout.pool.journal import digests
from rollout_envs.adapters.codesensei import CodeSenseiDialect
from rollout_transports.dialects import Dialect, HttpBodies
from rollout_transports.link import LinkSettings
from rollout_transports.websocket import WebSocketLink

from .damage import damaged, spoilt_json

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
_ENDPOINT, _BUFFER = Endpoint("127.0.0.1:1"), memoryview(bytearray(2**20))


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


def framed(message, draw, *, mask=False):
    at = draw.randrange(len(message) + 1)
    whole = [Frame(Opcode.TEXT, message)]
    split = [Frame(Opcode.TEXT, message[:at], fin=False), Frame(Opcode.CONT, message[at:])]
    frames = draw.choice([whole, whole, split])
    if draw.random() < 0.3:
        extra = Frame(
            draw.choice(list(Opcode)), draw.choice([b"", b"\x03\xe8", b"\x03\xf1", b"\x81\x02"])
        )
        frames.insert(draw.randrange(len(frames) + 1), extra)
    return b"".join(frame.serialize(mask=mask) for frame in frames)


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


@asynccontextmanager
async def fuzzer():
    yield _once


async def _once(draw):
    wire = damaged(framed(spoilt_json(draw.choice(_SEEDS), draw, others=_SEEDS), draw), draw)
    dialect = draw.choice([Dialect(), Dialect(), HttpBodies(Wire()), CodeSenseiDialect()])
    settings = LinkSettings(dialect=dialect, max_reply_bytes=draw.choice([200, 2**20]))
    kind, at = draw.choice(["step", "step", "reset", "state", "mcp"]), draw.randrange(len(wire) + 1)
    outcome = _outcome(settings, kind, [wire])
    # Where the reads fall decides between the shortcut and the core, and must not matter.
    assert _outcome(settings, kind, [wire[:at], wire[at:]]) == outcome, wire
    return (outcome if isinstance(outcome, type) else StepResult).__name__
