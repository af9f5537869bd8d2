"""A separate process that cleans up after the master has ended, even if it was killed.

It kills every process that the env has started, and removes the scratch folder along with the
targets of the links directly inside it. This file is also that process's script, so it imports only
the standard library.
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
_RLIMIT_LOCKS = 10
_REMOVAL_TRIES = 20


class CleanupProcess:
    """The master's handle on the cleanup process.

    Create it before the env is imported and before `process_tree.adopt`, so that the cleanup
    process is not the master's child.
    """

    def __init__(self, scratch: os.PathLike[str] | None) -> None:
        self._socket, theirs = socket.socketpair()
        mark = int.from_bytes(os.urandom(7)) + 2**60
        script = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(mark), scratch or ""]
        with theirs:
            descriptor = theirs.fileno()
            subprocess.run(
                script, stdin=descriptor, stdout=descriptor, cwd="/", start_new_session=True
            )
        self.pid = int(self._socket.recv(32))
        """The cleanup process, which is our child after all if we are a container's first."""
        if sys.platform == "linux":
            with suppress(ValueError, OSError):
                resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.getrlimit(_RLIMIT_LOCKS)[1]))

    def watch(self, pid: int) -> None:
        """Add a process group to those to kill. Outside Linux, only these are found."""
        with suppress(OSError):
            self._socket.sendall(b"%d\n" % pid)

    def forget(self, pid: int) -> None:
        self.watch(-pid)

    def detach(self) -> None:
        """Close a fork's copy of the socket, which would hide the master's exit."""
        self._socket.close()

    def close(self) -> None:
        """Clean up now, and wait until that is done."""
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            self._socket.recv(1)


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


def _wait_for_master(master: int) -> set[int]:
    """Wait in the background for the master to end, and return the watched process groups."""
    sources, groups, unread = [0], set(), b""
    with suppress(AttributeError, OSError):  # a fork that the import made may hold the socket open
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


def _marked_processes(mark: int) -> set[int]:
    found = set()
    with suppress(AttributeError, OSError):
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):
                if resource.prlimit(pid, _RLIMIT_LOCKS)[0] == mark:
                    found.add(pid)
    return found


def _main(master: int, mark: int, scratch: str) -> None:
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:  # a service's stop signals us all
        signal.signal(number, signal.SIG_IGN)
    groups, done = {-each for each in _wait_for_master(master)}, {master}
    while left := (groups | _marked_processes(mark)) - done:
        done |= left
        for each in left:
            with suppress(OSError):
                os.kill(each, signal.SIGKILL)
    with suppress(OSError):
        for link in [each.path for each in os.scandir(scratch) if each.is_symlink()]:
            remove(os.readlink(link))
    for attempt in range(_REMOVAL_TRIES):  # a process that is dying may finish one more write
        if os.path.lexists(scratch):
            time.sleep(attempt / 100)
            remove(scratch)


if __name__ == "__main__":
    _main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
