"""What the workers show the master through shared memory, which costs a step no system call."""

import fcntl
import mmap
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

BUILDING, ENDING = 1, -1
"""The count of a worker that has yet to build its env, and of one that is closing it."""


class Board:
    def __init__(self, seats: int) -> None:
        self.turns = memoryview(mmap.mmap(-1, 8 * seats)).cast("q")
        """For each seat, a count that is odd while its worker is inside the env's code."""
        self._cost = memoryview(mmap.mmap(-1, 8)).cast("q")
        self._locks = tempfile.TemporaryFile()  # noqa: SIM115  # it lasts as long as the process

    @property
    def session_cost(self) -> int:
        """The most memory that a session has needed, or 0 before the first is built."""
        return self._cost[0]

    def note_cost(self, size: int) -> None:
        self._cost[0] = max(self._cost[0], size)

    @contextmanager
    def writing(self, seat: int, *, wait: bool) -> Iterator[None]:
        """Keeps the master's frames out of a long reply. Raises `OSError` if it may not wait."""
        fcntl.lockf(self._locks, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), 1, seat)
        try:
            yield
        finally:
            fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, seat)
