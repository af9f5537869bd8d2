"""State that the master and its processes share in memory, so that a step needs no system call."""

import ctypes
import fcntl
import mmap
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .control import anonymous_file

_SIGNATURES = 2**16
BUILDING, CLOSING = 1, -1
"""The activity counter of a worker that has yet to build its env, and of one that is closing it."""


def signature_of(*resets: dict[str, Any]) -> int:
    """Hash the names of these resets' arguments. One trial covers all with the same hash."""
    names = [sorted(name for name in each if each[name] is not None) for each in resets]
    return zlib.crc32(ascii(names).encode()) % _SIGNATURES


class SharedStatus:
    """Shows the master which workers are busy, and everyone what has been learned about the env."""

    def __init__(self, slots: int) -> None:
        self.activity = memoryview(mmap.mmap(-1, 8 * slots)).cast("q")
        """A counter for each worker's slot, which is odd while the worker runs the env's code."""
        self.packed_session = memoryview(mmap.mmap(-1, 8 * slots)).cast("q")
        """For each worker that is a pack, the number of the session whose code it runs, or 0."""
        self.session_bytes = ctypes.c_int64.from_buffer(mmap.mmap(-1, 8))
        """The most memory that a session has needed, or 0 before the first is built."""
        self.constructor_draws = ctypes.c_bool.from_buffer(mmap.mmap(-1, 1))
        """Whether the env's constructor draws random numbers, and so needs the episode's seed."""
        self.imports_late = ctypes.c_bool.from_buffer(mmap.mmap(-1, 1))
        """Whether a template has imported what a reset would, which older processes lack."""
        self._counts_resets = mmap.mmap(-1, _SIGNATURES)
        self._locks = anonymous_file()

    def counts_resets(self, signature: int) -> bool | None:
        """Return whether the env counts resets with this signature, or `None` before a trial."""
        return (None, False, True)[self._counts_resets[signature]]

    def set_counts_resets(self, signature: int, counts: bool) -> None:
        self._counts_resets[signature] = 1 + counts

    @contextmanager
    def write_lock(self, slot: int, *, wait: bool) -> Iterator[None]:
        """Lock a worker's socket, so that no frame of the master's lands inside a long reply.

        Without `wait`, raises `OSError` if the lock is taken.
        """
        fcntl.lockf(self._locks, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), 1, slot)
        try:
            yield
        finally:
            fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, slot)
