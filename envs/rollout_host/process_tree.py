"""Finds, times and kills a process's descendants, even those outside its process group.

Only Linux lists them. Elsewhere only the process group is killed, and waiting is not measured.
"""

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_SET_NAME, _SET_CHILD_SUBREAPER = 15, 36
_SAMPLE_EVERY = 0.5  # seconds
_prctl = getattr(ctypes.CDLL(None), "prctl", None)


def adopt(on: bool = True) -> None:
    """Become the parent of each descendant whose own parent ends. A fork does not inherit this."""
    if _prctl:
        _prctl(_SET_CHILD_SUBREAPER, int(on), 0, 0, 0)


def name_process(name: str) -> None:
    """Set what `top` and `ps -e` call this process on Linux."""
    if _prctl:
        _prctl(_SET_NAME, name.encode(), 0, 0, 0)


def has_children() -> bool:
    """Return false if this process is known to have none, which is quicker than a search."""
    try:
        if hasattr(os, "waitid"):  # macOS lacks it before Python 3.13
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def children(pid: int | None = None) -> list[int]:
    """Return the children of a process, by default this one, including those it has adopted."""
    found: list[int] = []
    for thread in threads_of(pid or os.getpid()):
        with suppress(OSError):
            found += map(int, (thread / "children").read_bytes().split())
    return found


def bytes_written(pid: int | str = "self") -> int:
    """Return one more than the bytes that a process has written, or 0 if that is unknown.

    The count includes the children that the process has waited for.
    """
    with suppress(OSError, IndexError):
        descriptor = os.open(f"/proc/{pid}/io", os.O_RDONLY)
        try:
            return int(os.read(descriptor, 100).split()[3]) + 1
        finally:
            os.close(descriptor)
    return 0


def bytes_written_with_descendants() -> int | None:
    """Add up `bytes_written` for this process's tree, or return `None` if a child hides its own."""
    if not has_children():
        return bytes_written()
    counts = [bytes_written(each) for each in with_descendants(os.getpid())]
    return sum(counts) if all(counts[1:]) else None


def reap_children() -> Iterator[tuple[int, int]]:
    """Yield the pid and the exit code of each child that has ended, without waiting."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def kill_tree(pid: int) -> None:
    """Kill a process, its descendants and its process group."""
    _send(pid, signal.SIGSTOP)
    kill_descendants(pid)
    _send(pid, signal.SIGKILL)
    _send(-pid, signal.SIGKILL)


def kill_descendants(pid: int | None = None) -> None:
    """Kill all the descendants of a process, by default this one."""
    if pid is None and not has_children():
        return
    pid = pid or os.getpid()
    # All are stopped first, since a parent that died could hide its children from the search.
    stopped = _signal_descendants(pid, signal.SIGSTOP)
    for each in stopped:
        _send(each, signal.SIGKILL)
    if stopped:
        _signal_descendants(pid, signal.SIGKILL)  # a fork that was under way may have finished


def with_descendants(pid: int) -> Iterator[int]:
    """Yield a process and its descendants, each before its children are listed."""
    waiting = [pid]
    while waiting:
        yield (each := waiting.pop())
        waiting += children(each)


def threads_of(pid: int) -> list[Path]:
    """Return the folders in /proc of a process's threads."""
    with suppress(OSError):
        return list(Path(f"/proc/{pid}/task").iterdir())
    return []


def _signal_descendants(pid: int, number: int) -> set[int]:
    """Signal each descendant, searching until no new one is found, and return their pids."""
    known, count = {pid}, 0
    while count < (count := len(known)):
        for each in with_descendants(pid):
            if each not in known:
                known.add(each)
                _send(each, number)
    return known - {pid}


def _send(pid: int, number: int) -> None:
    with suppress(OSError):
        os.kill(pid, number)


class Stopwatch:
    """Times one step of a process, less the time that it waited for a core behind others."""

    def __init__(self) -> None:
        self._wall = self._waited = self._next_sample = 0.0
        self._delays: dict[Path, float] | None = None

    def is_past(self, limit: float, pid: int, elapsed: float) -> bool:
        """Add `elapsed` seconds, and return whether the step has now taken `limit` seconds."""
        self._wall += elapsed
        if self._wall >= min(self._next_sample, limit + self._waited):
            self._next_sample = self._wall + _SAMPLE_EVERY
            before, self._delays = self._delays, dict(_run_queue_delays(pid))
            if before is not None:
                grown = (delay - before.get(each, 0) for each, delay in self._delays.items())
                self._waited += max(grown, default=0)
        return self._wall - self._waited >= limit


def _run_queue_delays(pid: int) -> Iterator[tuple[Path, float]]:
    """Yield each thread of a process and of its descendants, with its seconds in the run queue."""
    for process in with_descendants(pid):
        for thread in threads_of(process):
            with suppress(OSError):
                yield thread, int((thread / "schedstat").read_bytes().split()[1]) / 1e9
