"""A process that cleans up when the master has gone, however it went.

It kills what the env has started, and removes the scratch folder, with whatever the links at its
top lead to. This file is also its script, so it imports only the standard library.
"""

import os
import resource
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

# Linux no longer enforces RLIMIT_LOCKS, so a random value of it can mark the master's descendants.
# Unlike a variable, it shows in a plain fork, and survives a command with an empty environment.
_MARK = 10
_TRIES = 20


class Janitor:
    """Start it before the import, and before `orphans.adopt`, so that it is not our child."""

    def __init__(self, scratch: os.PathLike[str] | None) -> None:
        self._line, theirs = socket.socketpair()
        mark = int.from_bytes(os.urandom(7)) + 2**60
        script = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(mark), scratch or ""]
        with theirs:
            line = theirs.fileno()
            subprocess.run(script, stdin=line, stdout=line, cwd="/", start_new_session=True)
        self.pid = int(self._line.recv(32))
        """It is our child after all if this process is a container's first."""
        if sys.platform == "linux":
            with suppress(ValueError, OSError):
                resource.setrlimit(_MARK, (mark, resource.getrlimit(_MARK)[1]))

    def watch(self, pid: int) -> None:
        """Have this process's group killed, which is all that can be found outside Linux."""
        with suppress(OSError):
            self._line.sendall(b"%d\n" % pid)

    def forget(self, pid: int) -> None:
        self.watch(-pid)

    def leave(self) -> None:
        """In a fork, close its copy of the line."""
        self._line.close()

    def close(self) -> None:
        """Clean up now, and wait until that is done."""
        with self._line, suppress(OSError):
            self._line.shutdown(socket.SHUT_WR)
            self._line.recv(1)


def remove(path: str) -> None:
    """Remove a file, or a folder even if parts of it are read-only. Links are not followed."""
    with suppress(OSError):
        return os.unlink(path)
    shutil.rmtree(path, ignore_errors=True)
    waiting = [path]
    while waiting:
        with suppress(OSError):
            if not os.path.islink(each := waiting.pop()):
                os.chmod(each, 0o700)
                waiting += [entry.path for entry in os.scandir(each) if entry.is_dir()]
    shutil.rmtree(path, ignore_errors=True)


def _await_end(master: int) -> set[int]:
    """Return the process groups that are still watched."""
    sources, groups, unread = [0], set(), b""
    with suppress(AttributeError, OSError):  # a fork that the import made may hold the line open
        sources.append(os.pidfd_open(master))
    if pid := os.fork():
        os.write(1, b"%d" % pid)
        os._exit(0)
    with suppress(OSError):
        while 0 in select.select(sources, [], [])[0] and (more := os.read(0, 4096)):
            *lines, unread = (unread + more).split(b"\n")
            for group in map(int, lines):
                groups.add(group) if group > 0 else groups.discard(-group)
    return groups


def _marked(mark: int) -> set[int]:
    found = set()
    with suppress(AttributeError, OSError):
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):
                if resource.prlimit(pid, _MARK)[0] == mark:
                    found.add(pid)
    return found


def _main(master: int, mark: int, scratch: str) -> None:
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:  # a service's stop signals us all
        signal.signal(number, signal.SIG_IGN)
    groups, done = {-each for each in _await_end(master)}, {master}
    while left := (groups | _marked(mark)) - done:
        done |= left
        for each in left:
            with suppress(OSError):
                os.kill(each, signal.SIGKILL)
    with suppress(OSError):
        for link in [each.path for each in os.scandir(scratch) if each.is_symlink()]:
            remove(os.readlink(link))
    for attempt in range(_TRIES):  # a process that is dying may finish one more write
        if os.path.lexists(scratch):
            time.sleep(attempt / 100)
            remove(scratch)


if __name__ == "__main__":
    _main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
