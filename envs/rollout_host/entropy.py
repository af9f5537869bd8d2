"""Records the random bytes that Python hands out, so that a replay can be given the same ones."""

import base64
import hashlib
import io
import itertools
import os
import random
import tempfile
from collections.abc import Callable
from typing import Any

_MAX_RECORDED_BYTES = 2**17
_system_urandom = os.urandom


class EntropyRecorder:
    """Replaces `os.urandom` for the life of the process. Make it before the env is imported."""

    def __init__(self) -> None:
        self.on_use: Callable[[], None] | None = None
        """A function to call whenever code asks `os.urandom` for bytes."""
        self.stop()
        os.urandom = random._urandom = self._urandom  # type: ignore[attr-defined]
        # tempfile reseeds after a fork, so a clone and a replay would draw different names.
        tempfile._RandomNameSequence.rng = random.SystemRandom()  # type: ignore[attr-defined]

    def start(self, recording: str | None) -> None:
        """Begin a new recording. If an earlier one is given, its bytes are handed out first."""
        self._recorded: bytearray | None = bytearray(base64.b64decode(recording or ""))
        self._to_replay = io.BytesIO(self._recorded)

    def stop(self) -> None:
        self._recorded, self._to_replay = None, io.BytesIO()
        self.source: Callable[[int], bytes] = _system_urandom
        """What gives the bytes that are not replayed."""

    def recording(self) -> str | None:
        """Return the bytes handed out since `start` in base64, or `None` if there were too many."""
        return None if self._recorded is None else base64.b64encode(self._recorded).decode()

    def take(self, size: int) -> bytes:
        """Return random bytes without calling `on_use`."""
        replayed = self._to_replay.read(max(size, 0))
        fresh = self.source(size - len(replayed))
        if (recorded := self._recorded) is not None:
            if len(recorded) + len(fresh) > _MAX_RECORDED_BYTES:
                self._recorded = None
            else:
                recorded.extend(fresh)
        return replayed + fresh

    def _urandom(self, size: int, /) -> bytes:
        if self.on_use:
            self.on_use()
        return self.take(size)


def new_key() -> bytes:
    return _system_urandom(32)


def keyed_source(key: bytes) -> Callable[[int], bytes]:
    """Return a source of bytes that are random, and are the same again for the same key."""
    calls = itertools.count()

    def source(size: int) -> bytes:
        if size < 0:
            return _system_urandom(size)  # which raises the usual error
        return hashlib.shake_256(b"%b%d" % (key, next(calls))).digest(size)

    return source


def global_random_state(numpy: Any) -> Any:
    """Return the `RandomState` behind `numpy.random`, which NumPy keeps private."""
    return numpy.random.mtrand._rand


def global_bit_generator(numpy: Any) -> Any:
    """Return the bit generator behind `numpy.random`, which older NumPy keeps private."""
    return global_random_state(numpy)._bit_generator


def seed_sequence(bit_generator: Any) -> Any:
    """Return a bit generator's seed sequence, which older NumPy keeps private."""
    return bit_generator._seed_seq
