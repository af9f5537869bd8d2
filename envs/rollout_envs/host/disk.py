"""Notices when a file that this session writes is changed by another. Forks share the disk."""

import os
import stat
import sys
from contextlib import suppress
from typing import Any

_MOST_FILES = 32
_NO_STATE = ("__pycache__", ".lock", ".log", "/dev/", ":memory:")


class Disk:
    """It watches for as long as the process lives."""

    def __init__(self) -> None:
        self.written: dict[str, object] = {}
        """The latest files that the env wrote, and how each was after our last request."""
        sys.addaudithook(self._note)

    def changed_by_another(self) -> str | None:
        """Since the last `remember`."""
        return next((path for path, was in self.written.items() if was != _stamp(path)), None)

    def remember(self) -> None:
        stamps = ((path, _stamp(path)) for path in list(self.written))
        self.written = {path: it for path, it in stamps if it or path.endswith("-wal")}

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            flags = arguments[2]
            if not flags & os.O_ACCMODE or flags & (os.O_APPEND | os.O_EXCL):
                return
        elif event != "sqlite3.connect":
            return
        with suppress(TypeError, OSError):  # a descriptor, or a folder that is gone
            name = os.fsdecode(arguments[0])
            if name and not any(each in name for each in _NO_STATE):
                paths = [name] if event == "open" else [name, f"{name}-wal"]
                new = dict.fromkeys(map(os.path.abspath, paths))
                # Another thread may be reading the old one.
                self.written = dict(list((new | self.written).items())[:_MOST_FILES])


def _stamp(path: str) -> object:
    with suppress(OSError, ValueError):
        if stat.S_ISREG((found := os.stat(path)).st_mode):
            return found.st_mtime_ns, found.st_size, found.st_ino
    return None
