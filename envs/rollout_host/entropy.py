"""Records the entropy that Python hands out, so that a replay can be given the same."""

import base64
import io
import os
import random
import tempfile
from collections.abc import Callable
from typing import Any

_MOST_BYTES = 2**17
_fresh = os.urandom


class Entropy:
    """It stands in for `os.urandom` from now on, so make it before the env is imported."""

    def __init__(self) -> None:
        self.on_use: Callable[[], None] | None = None
        self.stop()
        os.urandom = random._urandom = self._urandom  # type: ignore[attr-defined]
        # tempfile makes a new generator in each process, which a clone would and a replay not.
        tempfile._RandomNameSequence.rng = random.SystemRandom()  # type: ignore[attr-defined]

    def start(self, fed: str | None) -> None:
        """Begin a new recording. It starts with what is `fed`, which is handed out first."""
        self._recorded: bytearray | None = bytearray(base64.b64decode(fed or ""))
        self._fed = io.BytesIO(self._recorded)

    def stop(self) -> None:
        self._recorded, self._fed = None, io.BytesIO()

    def recording(self) -> str | None:
        return None if self._recorded is None else base64.b64encode(self._recorded).decode()

    def take(self, size: int) -> bytes:
        fed = self._fed.read(max(size, 0))
        fresh = _fresh(size - len(fed))
        if (recorded := self._recorded) is not None:
            if len(recorded) + len(fresh) > _MOST_BYTES:
                self._recorded = None
            else:
                recorded.extend(fresh)
        return fed + fresh

    def _urandom(self, size: int, /) -> bytes:
        if self.on_use:
            self.on_use()
        return self.take(size)


def global_bits(numpy: Any) -> Any:
    """The bit generator behind `numpy.random`. This and the next are public only in newer NumPy."""
    return numpy.random.mtrand._rand._bit_generator


def seed_sequence(bits: Any) -> Any:
    return bits._seed_seq
