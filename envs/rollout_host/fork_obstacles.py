"""Finds the sockets, subprocesses, threads and devices that a fork cannot have a copy of.

Each obstacle is described in words that can follow "the env has", such as "a subprocess".
"""

import os
import socket
import stat
import threading
import time
from collections.abc import Collection
from contextlib import suppress

from . import process_tree
from .disks.open_files import descriptors, opened_since, path_of
from .disks.paths import list_folder
from .threads import end_idle_threads

_JOIN_TIMEOUT = 0.5  # seconds for threads that have been told to stop
_EXIT_TIMEOUT = 0.1  # seconds for the kernel to drop a thread that has been joined
_HARMLESS_THREADS = ("TMonitor", "jemalloc_bg_thd")  # the first is tqdm's
_GPUS = ("/dev/nvidia", "/dev/dri/", "/dev/kfd", "/dev/dxg")


class ForkObstacles:
    """Compares the process with what it held when this was made, before the env's code ran."""

    def __init__(self) -> None:
        self._descriptors, self._children = descriptors(), _running_children()
        self._threads = process_tree.threads_of(os.getpid())

    def after_import(self) -> str | None:
        """Describe something that the import has left which all sessions would have to share."""
        for fd, status in opened_since(self._descriptors).items():
            if stat.S_ISSOCK(status.st_mode) and _is_connection(fd, socket.SOCK_STREAM):
                return "a socket"
        return "a subprocess" if self._subprocesses() else _python_thread()

    def before_clone(self, host_descriptors: Collection[int]) -> str | None:
        """Describe something that the env holds which a clone would lack or share.

        A connection is reported first, since it means that the env may act outside its process.
        """
        opened = opened_since(self._descriptors).items()
        new = {fd: status.st_mode for fd, status in opened if fd not in host_descriptors}
        subprocesses = self._subprocesses()
        if any(stat.S_ISSOCK(mode) and _is_connection(fd) for fd, mode in new.items()) or any(
            _has_network_socket(each)
            for pid in subprocesses
            for each in process_tree.with_descendants(pid)
        ):
            return "a socket"
        if subprocesses:
            return "a subprocess"
        if thread := _python_thread() or self._native_thread():
            return thread
        for fd, mode in new.items():
            if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
                return "a pipe" if stat.S_ISFIFO(mode) else "a socket"
            if stat.S_ISCHR(mode) and path_of(fd).startswith(_GPUS):
                return "a GPU in use"
        return None

    def _subprocesses(self) -> list[int]:
        return [pid for pid in _running_children() if pid not in self._children]

    def _native_thread(self) -> str | None:
        """Describe a thread that C code started. Python's threads must have been checked first."""
        known = {str(os.getpid()), *(str(each.native_id) for each in threading.enumerate())}
        deadline = time.monotonic() + _EXIT_TIMEOUT
        for thread in process_tree.threads_of(os.getpid()):
            if thread in self._threads or thread.name in known:
                continue
            with suppress(OSError):  # it has gone
                comm = thread / "comm"
                while (name := os.fsdecode(comm.read_bytes()).strip()) not in _HARMLESS_THREADS:
                    if time.monotonic() > deadline:
                        return f"a thread ({name})"
                    time.sleep(0.001)
        return None


def _python_thread() -> str | None:
    """Describe a Python thread that does not end by itself within a moment."""
    end_idle_threads()
    deadline = time.monotonic() + _JOIN_TIMEOUT
    for thread in threading.enumerate():
        if thread is threading.current_thread() or type(thread).__name__ in _HARMLESS_THREADS:
            continue
        with suppress(RuntimeError, AssertionError):  # one that C started cannot be joined
            thread.join(max(deadline - time.monotonic(), 0))
        if thread.is_alive():
            return f"a thread ({thread.name})"
    return None


def _running_children() -> list[int]:
    """Return the children that still run. Where the system lists none, -1 stands for them all."""
    try:
        if hasattr(os, "waitid"):  # which leaves an exit code for the env to read
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        else:
            os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return []
    listed = process_tree.children()
    return [pid for pid in listed if not _has_ended(pid)] if listed else [-1]


def _has_ended(pid: int) -> bool:
    with suppress(ChildProcessError):
        return bool(os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
    return True


def _has_network_socket(pid: int) -> bool:
    for name in list_folder(f"/proc/{pid}/fd"):
        with suppress(OSError):
            protocol = os.getxattr(f"/proc/{pid}/fd/{name}", "system.sockprotoname")
            if protocol.startswith((b"TCP", b"MPTCP", b"UDP")):
                return True
    return False


def _is_connection(fd: int, kind: int | None = None) -> bool:
    """Return whether a socket has an address, unlike a socket pair such as an event loop's."""
    with socket.socket(fileno=os.dup(fd)) as found, suppress(OSError):
        return kind in (None, found.type) and bool(found.getsockname() or found.getpeername())
    return False
