"""The messages between a vector env and the Gymnasium envs on a host that it has started.

An array travels as its own bytes, and anything else is pickled, as in Gymnasium's own workers.
"""

import marshal
import math
import pickle
import struct
import zlib
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from rollout_transports.dialects import Dialect
from rollout_transports.errors import ProtocolError
from rollout_transports.messages import Encoded, Kind, Reply, StepResult

DESCRIPTION = ("observation_space", "action_space", "metadata", "render_mode")
"""The attributes of an env that answer a `state` request."""
Attributes: TypeAlias = dict[str, tuple[int, bytes]]
"""What the user has set on an env: by name, the number of the change and the pickled value."""
WITH_ATTRIBUTES = 255
"""The first byte of a step that carries `Attributes` too. No header is that long."""

# The first byte of a result or of any other answer. That of an error frame is `{`.
_RESULT, _ANSWER = 1, 2
# Then a result has its reward, its two flags, and the checksum and the size of its observation.
_HEAD = struct.Struct("<Bd??II")


def dump_value(value: Any) -> bytes:
    """Encode an observation or an action: a byte for the size of a header, that, and the data."""
    if type(value) is np.ndarray and (header := _header(value.dtype, value.shape)):
        return b"".join((header, value.tobytes()))
    if isinstance(value, np.number) and (header := _header(value.dtype, None)):
        return b"".join((header, value))
    return b"\0" + pickle.dumps(value)


def dump_rows(batch: Any) -> list[Encoded] | None:
    """Return `dump_value` of each row, more quickly, or `None` if this is no array of numbers."""
    if type(batch) is not np.ndarray or not (batch.ndim and batch.size):
        return None
    if not (header := _header(batch.dtype, batch.shape[1:] or None)):
        return None
    data, size = batch.tobytes(), batch.nbytes // len(batch)
    return [Encoded(header + data[at : at + size]) for at in range(0, len(data), size)]


def with_attributes(step: bytes, attributes: Attributes) -> Encoded:
    return Encoded(b"%c%b" % (WITH_ATTRIBUTES, pickle.dumps((bytes(step), attributes))))


def load_value(data: bytes, start: int = 0) -> Any:
    """Decode what `dump_value` gave, from `start` on. An array is a read-only view of `data`."""
    if not (size := data[start]):
        return pickle.loads(memoryview(data)[start + 1 :])
    end = start + 1 + size
    dtype, shape = _layout(data[start + 1 : end])
    array = np.ndarray(shape or (), dtype, data, end)
    return array[()] if shape is None else array


@lru_cache
def _header(dtype: Any, shape: tuple[int, ...] | None) -> bytes | None:
    layout = marshal.dumps((dtype.str, shape), 2)
    return b"%c%b" % (len(layout), layout) if dtype.kind in "biuf" and len(layout) < 255 else None


@lru_cache
def _layout(header: bytes) -> tuple[Any, tuple[int, ...] | None]:
    dtype, shape = marshal.loads(header)
    return np.dtype(dtype), shape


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
        observation = load_value(raw, _HEAD.size)
        info = pickle.loads(raw[end:]) if len(raw) > end else {}
        return StepResult(
            (observation, terminated), reward, terminated or truncated, info, truncated
        )
