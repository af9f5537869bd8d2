"""The messages between a vector env and the Gymnasium envs on a host that it has started.

An array travels as its own bytes, and anything else is pickled, as in Gymnasium's own workers.
"""

import marshal
import math
import pickle
import struct
import zlib
from typing import Any

import numpy as np

from rollout_transports.dialects import Dialect
from rollout_transports.errors import ProtocolError
from rollout_transports.messages import Kind, Reply, StepResult

DESCRIPTION = ("observation_space", "action_space", "metadata", "render_mode")
"""The attributes of an env that answer a `state` request, beside `has_masks`."""

# The first byte of a result or of any other answer. That of an error frame is `{`.
_RESULT, _ANSWER = 1, 2
# Then a result has its reward, its two flags, and the checksum and the size of its observation.
_HEAD = struct.Struct("<Bd??II")
_PICKLED = pickle.PROTO[0]


def dump_value(value: Any) -> bytes:
    """Encode an observation or an action."""
    if (type(value) is np.ndarray or isinstance(value, np.number)) and value.dtype.kind in "biuf":
        shape = value.shape if type(value) is np.ndarray else None
        return marshal.dumps((value.dtype.str, shape, value.tobytes()), 2)
    return pickle.dumps(value)


def load_value(data: bytes | memoryview, *, copy: bool = True) -> Any:
    """Decode what `dump_value` gave. Without `copy`, an array may be read-only."""
    if data[0] == _PICKLED:
        return pickle.loads(data)
    dtype, shape, content = marshal.loads(data)
    if shape is None:
        return np.frombuffer(content, dtype)[0]
    return np.ndarray(shape, dtype, bytearray(content) if copy else content)


def dump_result(observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> bytes:
    """Encode what a step returned. Raises `ProtocolError` if that cannot be trained on or sent."""
    try:
        if not math.isfinite(reward):
            raise ValueError(f"the reward was {reward}")
        seen = dump_value(observation)
        head = _HEAD.pack(_RESULT, reward, terminated, truncated, zlib.crc32(seen), len(seen))
        return b"".join((head, seen, pickle.dumps(dict(info)) if info else b""))
    except Exception as error:
        raise ProtocolError(f"the env's reply cannot be used ({error}); fix the env") from None


def dump_answer(fields: dict[str, Any]) -> bytes:
    return b"%c%b" % (_ANSWER, pickle.dumps(fields))


class GymFrames(Dialect):
    """Reads the host's replies. A result's metadata is the env's `info`.

    Its observation is a pair of the env's and `terminated`, which can be true beside `truncated`.
    """

    summary_bytes = _HEAD.size

    def parse(self, kind: Kind, raw: bytes) -> Reply:
        if raw[0] == _ANSWER:
            return dict(pickle.loads(raw[1:]))
        if raw[0] != _RESULT:
            return super().parse(kind, raw)  # which raises the error
        _, reward, terminated, truncated, _, size = _HEAD.unpack_from(raw)
        end = _HEAD.size + size
        observation = load_value(memoryview(raw)[_HEAD.size : end], copy=False)
        info = pickle.loads(raw[end:]) if len(raw) > end else {}
        return StepResult(
            (observation, terminated), reward, terminated or truncated, info, truncated
        )
