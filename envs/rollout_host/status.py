"""What the workers show the master through shared memory, which costs a step no system call."""

import fcntl
import mmap
from collections.abc import Iterator
from contextlib import contextmanager

from .parcels import nameless_file

KINDS = 2**16
"""How many kinds of reset are told apart."""
BUILDING, ENDING = 1, -1
"""The count of a worker that has yet to build its env, and of one that is closing it."""


class Board:
    def __init__(self, seats: int) -> None:
        self.turns = memoryview(mmap.mmap(-1, 8 * seats)).cast("q")
        """For each seat, a count that is odd while its worker is inside the env's code."""
        self._cost = memoryview(mmap.mmap(-1, 8)).cast("q")
        self._drew = mmap.mmap(-1, 1)
        self._counts = mmap.mmap(-1, KINDS)
        self._locks = nameless_file()

    @property
    def session_cost(self) -> int:
        """The most memory that a session has needed, or 0 before the first is built."""
        return self._cost[0]

    def note_cost(self, size: int) -> None:
        self._cost[0] = max(self._cost[0], size)

    @property
    def constructor_draws(self) -> bool:
        """Whether the env's constructor has been seen to draw at random, and so needs the seed."""
        return bool(self._drew[0])

    def note_constructor_draws(self) -> None:
        self._drew[0] = 1

    def counts(self, kind: int) -> bool | None:
        """Whether the env counts its resets of this kind, or `None` before a trial has shown it."""
        return (None, False, True)[self._counts[kind]]

    def note_counts(self, kind: int, counts: bool) -> None:
        self._counts[kind] = 1 + counts

    @contextmanager
    def writing(self, seat: int, *, wait: bool) -> Iterator[None]:
        """Keeps the master's frames out of a long reply. Raises `OSError` if it may not wait."""
        fcntl.lockf(self._locks, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), 1, seat)
        try:
            yield
        finally:
            fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, seat)
