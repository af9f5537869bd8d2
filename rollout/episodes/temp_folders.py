"""Temporary paths that last as long as an object, and never outlast this process."""

import atexit
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path

# The script removes each folder that is named on its input, so that the event loop need not. It
# removes them all when that input ends, which happens even if this process is killed.
_CLEANER_SCRIPT = """
import os, shutil, sys
if hasattr(os, "fork") and os.fork():
    os._exit(0)  # Ray kills an actor's children along with it
while name := sys.stdin.readline().strip():
    shutil.rmtree(os.path.join(sys.argv[1], name), ignore_errors=True)
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""

_locks: dict[int, threading.Lock] = {}  # by process, since a fork needs its own
_cleaners: dict[int, "_Cleaner"] = {}


class _Cleaner:
    """A helper process that deletes this process's temporary folders."""

    def __init__(self) -> None:
        self.root = Path(tempfile.gettempdir(), f"rollout-files-{secrets.token_hex(8)}")
        self._pid = os.getpid()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _CLEANER_SCRIPT, self.root],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        atexit.register(self._finish)
        if hasattr(os, "fork"):
            self._process.wait()

    def remove(self, name: str) -> None:
        assert self._process.stdin is not None
        if self._pid == os.getpid():
            with suppress(OSError, ValueError):  # the cleaner has exited
                self._process.stdin.write(f"{name}\n".encode())

    def _finish(self) -> None:
        if self._pid == os.getpid():
            self._process.communicate(b"\n")  # closing is not enough if a fork holds the pipe too


def folder_for(owner: object) -> Path:
    """Make an empty folder, which is removed once `owner` has been freed."""
    with _locks.setdefault(pid := os.getpid(), threading.Lock()):
        cleaner = _cleaners[pid] = _cleaners.get(pid) or _Cleaner()
    cleaner.root.mkdir(0o700, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=cleaner.root))
    weakref.finalize(owner, cleaner.remove, folder.name).atexit = False
    return folder
