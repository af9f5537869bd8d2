"""What the workers show the master through shared memory, which costs a step no system call."""

import fcntl
import mmap
import os
import sys
import tempfile
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

BUILDING, ENDING = 1, -1
"""The count of a worker that has yet to build its env, and of one that is closing it."""

_PLACES = 2**16
_HERE = os.path.dirname(__file__)


class Board:
    def __init__(self, seats: int) -> None:
        self.turns = memoryview(mmap.mmap(-1, 8 * seats)).cast("q")
        """For each seat, a count that is odd while its worker is inside the env's code."""
        self._cost = memoryview(mmap.mmap(-1, 8)).cast("q")
        self._shown = mmap.mmap(-1, _PLACES)
        self._locks = tempfile.TemporaryFile()  # noqa: SIM115  # it lasts as long as the process

    @property
    def session_cost(self) -> int:
        """The most memory that a session has needed, or 0 before the first is built."""
        return self._cost[0]

    def note_cost(self, size: int) -> None:
        self._cost[0] = max(self._cost[0], size)

    def show(self, error: BaseException) -> None:
        """Print a traceback, unless some worker has printed one from the same place."""
        report = traceback.TracebackException.from_exception(error)
        own = [each for each in report.stack if not each.filename.startswith(_HERE)]
        if isinstance(error, ValidationError) and all(map(_is_a_library, own)):
            return  # it is the action's fault, and the client is told
        places = [(each.filename, each.lineno) for each in report.stack]
        place = zlib.crc32(ascii((type(error), places)).encode()) % _PLACES
        if not self._shown[place]:
            self._shown[place] = 1
            report.stack = traceback.StackSummary.from_list(own)
            print("".join(report.format()), end="", file=sys.stderr, flush=True)

    @contextmanager
    def writing(self, seat: int, *, wait: bool) -> Iterator[None]:
        """Keeps the master's frames out of a long reply. Raises `OSError` if it may not wait."""
        fcntl.lockf(self._locks, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), 1, seat)
        try:
            yield
        finally:
            fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, seat)


def _is_a_library(frame: traceback.FrameSummary) -> bool:
    return "/pydantic/" in frame.filename or "/openenv/core/" in frame.filename
