"""What a fork would share with its parent, or lack, since it copies only memory."""

import fcntl
import os
import socket
import stat
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from .threads import end_idle_threads

_FOLDER = "/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd"
_ENDING = 0.5  # seconds for threads that have been told to stop
_HARMLESS_THREADS = ("TMonitor",)  # tqdm's


def descriptors() -> dict[int, os.stat_result]:
    found = {}
    for number in map(int, os.listdir(_FOLDER)):
        with suppress(OSError):  # the listing's own
            found[number] = os.fstat(number)
    return found


@dataclass(frozen=True)
class Holdings:
    """What the process held before any of the env's code ran."""

    before: dict[int, os.stat_result]
    had_children: bool

    @classmethod
    def now(cls) -> "Holdings":
        return cls(descriptors(), _has_children())

    def blocks_sessions(self) -> str | None:
        """What the import has opened or started that sessions cannot each have a copy of."""
        for number, it in self._new().items():
            if stat.S_ISSOCK(it.st_mode) and _is_named(number):
                return "a socket"
            if stat.S_ISREG(it.st_mode) and _flags(number) & os.O_ACCMODE == os.O_RDWR:
                return "a file that is open for writing"
        return self._running()

    def blocks_clones(self, ours: Collection[int]) -> str | None:
        """What the env has that a clone cannot have a copy of."""
        if running := self._running():
            return running
        for number, it in self._new().items():
            if number in ours:
                continue
            if stat.S_ISSOCK(it.st_mode) or stat.S_ISFIFO(it.st_mode):
                return "a socket" if stat.S_ISSOCK(it.st_mode) else "a pipe"
            flags = _flags(number)
            if stat.S_ISREG(it.st_mode) and flags & os.O_ACCMODE and not flags & os.O_APPEND:
                return "a file that is open for writing"
        return None

    def _new(self) -> dict[int, os.stat_result]:
        return {
            number: it
            for number, it in descriptors().items()
            if not (number in self.before and os.path.samestat(it, self.before[number]))
        }

    def _running(self) -> str | None:
        if not self.had_children and _has_children():
            return "a subprocess"
        end_idle_threads()
        until = time.monotonic() + _ENDING
        for thread in threading.enumerate():
            if thread is threading.current_thread() or type(thread).__name__ in _HARMLESS_THREADS:
                continue
            with suppress(RuntimeError, AssertionError):  # one that C started cannot be joined
                thread.join(max(until - time.monotonic(), 0))
            if thread.is_alive():
                return f"a thread ({thread.name})"
        return None


def reading_positions() -> dict[int, int]:
    """Of the files that are open for reading. Forks share a position until they `reopen`."""
    return {
        number: os.lseek(number, 0, os.SEEK_CUR)
        for number, it in descriptors().items()
        if stat.S_ISREG(it.st_mode) and not _flags(number) & os.O_ACCMODE
    }


def reopen(positions: dict[int, int]) -> None:
    for number, position in positions.items():
        with suppress(OSError):
            own = os.open(f"/proc/self/fd/{number}", os.O_RDONLY)
            os.lseek(own, position, os.SEEK_SET)
            os.dup2(own, number, os.get_inheritable(number))
            os.close(own)


def _flags(number: int) -> int:
    return fcntl.fcntl(number, fcntl.F_GETFL)


def _has_children() -> bool:
    try:
        if hasattr(os, "waitid"):  # which leaves an exit code for the env to read
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        else:
            os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def _is_named(number: int) -> bool:
    """Whether it is a stream to the outside, and not an event loop's pair or a log's datagrams."""
    with socket.socket(fileno=os.dup(number)) as it:
        with suppress(OSError):
            return it.type == socket.SOCK_STREAM and bool(it.getsockname() or it.getpeername())
        return False
