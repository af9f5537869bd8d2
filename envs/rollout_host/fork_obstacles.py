"""What a fork would share with its parent, or lack, since it copies only memory."""

import os
import socket
import stat
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from . import orphans
from .disks.copying import names_in
from .disks.open_files import descriptors, opened_since, path_of
from .threads import end_idle_threads

_ENDING = 0.5  # seconds for threads that have been told to stop
_EXITING = 0.1  # seconds for the kernel to drop a thread that has been joined
_HARMLESS_THREADS = ("TMonitor", "jemalloc_bg_thd")  # the first is tqdm's
_GPUS = ("/dev/nvidia", "/dev/dri/", "/dev/kfd", "/dev/dxg")


@dataclass(frozen=True)
class Holdings:
    """What the process held before any of the env's code ran."""

    before: dict[int, os.stat_result]
    children: list[int]
    threads: list[Path]

    @classmethod
    def now(cls) -> "Holdings":
        return cls(descriptors(), _children(), orphans.threads_of(os.getpid()))

    def blocks_sessions(self) -> str | None:
        """What the import has opened or started that sessions cannot each have a copy of."""
        for number, it in opened_since(self.before).items():
            if stat.S_ISSOCK(it.st_mode) and _is_connection(number, socket.SOCK_STREAM):
                return "a socket"
        return "a subprocess" if self._subprocesses() else _python_thread()

    def blocks_clones(self, ours: Collection[int]) -> str | None:
        """What the env has that a clone cannot have a copy of.

        A connection is named before all else, since an env that has one may act on the outside.
        """
        new = {n: it.st_mode for n, it in opened_since(self.before).items() if n not in ours}
        subprocesses = self._subprocesses()
        if any(stat.S_ISSOCK(mode) and _is_connection(n) for n, mode in new.items()) or any(
            _has_network_socket(each) for pid in subprocesses for each in orphans.family(pid)
        ):
            return "a socket"
        if subprocesses:
            return "a subprocess"
        if thread := _python_thread() or self._native_thread():
            return thread
        for number, mode in new.items():
            if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
                return "a pipe" if stat.S_ISFIFO(mode) else "a socket"
            if stat.S_ISCHR(mode) and path_of(number).startswith(_GPUS):
                return "a GPU in use"
        return None

    def _subprocesses(self) -> list[int]:
        return [pid for pid in _children() if pid not in self.children]

    def _native_thread(self) -> str | None:
        """Name a thread that C started. Call this when Python's own are known to be harmless."""
        known = {str(each.native_id) for each in threading.enumerate()}
        until = time.monotonic() + _EXITING
        for thread in orphans.threads_of(os.getpid()):
            if thread in self.threads or thread.name in known or thread.name == str(os.getpid()):
                continue
            with suppress(OSError):  # it has gone
                while (
                    name := os.fsdecode((thread / "comm").read_bytes()).strip()
                ) not in _HARMLESS_THREADS:
                    if time.monotonic() > until:
                        return f"a thread ({name})"
                    time.sleep(0.001)
        return None


def _python_thread() -> str | None:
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


def _children() -> list[int]:
    """Return the children that still run. Where the system lists none, -1 stands for them all."""
    try:
        if hasattr(os, "waitid"):  # which leaves an exit code for the env to read
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        else:
            os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return []
    listed = orphans.children()
    return [pid for pid in listed if not _has_ended(pid)] if listed else [-1]


def _has_ended(pid: int) -> bool:
    with suppress(ChildProcessError):
        return bool(os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
    return True


def _has_network_socket(pid: int) -> bool:
    for name in names_in(f"/proc/{pid}/fd"):
        with suppress(OSError):
            protocol = os.getxattr(f"/proc/{pid}/fd/{name}", "system.sockprotoname")
            if protocol.startswith((b"TCP", b"MPTCP", b"UDP")):
                return True
    return False


def _is_connection(number: int, kind: int | None = None) -> bool:
    """Whether it may lead to the outside, and is not one of a pair such as an event loop's."""
    with socket.socket(fileno=os.dup(number)) as it:
        with suppress(OSError):
            return kind in (None, it.type) and bool(it.getsockname() or it.getpeername())
        return False
