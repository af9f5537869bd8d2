"""Stops the run if two running episodes write the same file outside their private folders."""

import inspect
import mmap
import os
import re
import stat
import sysconfig
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ..audit import FileListener, WriteKind, auditor
from .base import SharedFile
from .paths import MODE, Stamp, is_under, stamp, wal_stamp

CACHE_LOG_OR_LOCK = re.compile(
    r"cache|torchinductor|(?<![a-z])(logs?|locks?)(?![a-z])|-shm$", re.IGNORECASE
)
"""Matches the paths of files that programs expect to share, and that hold no episode's state."""
POSSIBLE_PATH = re.compile(r"[\w./~+@%-]+")
"""Matches each word of a command or of source code that could be a path."""

_SLOTS = 2**17
_COUNT_BITS = 2**24 - 1  # the low bits of a counter; the others are from its path's hash
_MAX_FILES, _MAX_WORDS = 256, 2000
_STDLIB = os.path.dirname(sysconfig.__file__)
_HOST = os.path.dirname(os.path.dirname(__file__))
# These modules run commands of their own choosing, whoever calls them.
_SYSTEM_PROBES = f"{_STDLIB}/platform.py", f"{_STDLIB}/ctypes/util.py"


@dataclass
class _FileUse:
    """What one episode knows of a real file that it has used."""

    expected_counter: int
    """What the file's counter reads if no other episode has used it since this one first did."""
    first_stamps: tuple[Stamp | None, ...]
    only_appends: bool = True


class ConflictDetector(FileListener):
    """Counts each use of a real file in memory that all episodes share, to find those in conflict.

    Make it in the master, before the env is imported. It listens for the life of the process.
    `may_write` says whether a real path is private, or is one that the user has shared.
    """

    def __init__(self, may_write: Callable[[str], bool]) -> None:
        self._may_write = may_write
        self._counters = memoryview(mmap.mmap(-1, 8 * _SLOTS)).cast("q")
        self.uses: dict[str, _FileUse] = {}
        """The real files that this episode has used. Without any, there is no conflict."""
        self.env_package = ""
        """The env's own package, which may be installed among the libraries."""
        auditor().listeners.append(self)

    def begin_episode(self) -> None:
        """Forget the files that the parent process used."""
        self.uses = {}

    def check_conflicts(self) -> None:
        """Raise `SharedFile` if a file that this and another episode have used has changed."""
        for path, use in list(self.uses.items()):
            counter, expected = self._counters[hash(path) % _SLOTS], use.expected_counter
            used_by_others = counter != expected and counter | _COUNT_BITS == expected | _COUNT_BITS
            if used_by_others and not use.only_appends and use.first_stamps != _stamps(path):
                raise SharedFile(
                    f"the env writes {path}, and another episode wrote it at the same time, so one "
                    "could change the other's result. Keep such state in a relative path or in a "
                    f"file from `tempfile`; or if episodes may all write it, give --share {path}"
                )

    def caller(self) -> Literal["env", "logging", "library"]:
        """Return whose code chose to make the present call. The host counts as a library."""
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            file = frame.f_code.co_filename
            if self._is_env_code(file):
                return "env"
            if file.startswith(f"{_STDLIB}/logging/"):
                return "logging"
            is_installed = "-packages/" in file and not file.startswith(_HOST)
            if is_installed or "importlib" in file or file in _SYSTEM_PROBES:
                break
        return "library"

    def on_read(self, name: str) -> None:
        if self.uses and (use := self.uses.get(os.path.realpath(name))):
            use.only_appends = False

    def on_write(self, path: str, kind: WriteKind) -> None:
        self._count_use(path, appends=kind == "append")

    def on_database(self, path: str, *, is_read_only: bool) -> None:
        if is_read_only or os.path.exists(path):
            self._on_possible_write(path)
        else:
            self.on_write(path, "replace")

    def on_command(self, command: str, folder: str) -> None:
        for word in POSSIBLE_PATH.findall(os.path.expandvars(command))[:_MAX_WORDS]:
            name = os.path.join(folder, os.path.expanduser(word))
            if "/" in name.removeprefix("./"):
                self._on_possible_write(os.path.realpath(name))

    def _on_possible_write(self, path: str) -> None:
        """Handle a path that is given to SQLite or a subprocess, whose writes are not seen."""
        self._count_use(path, appends=False)

    def _is_env_code(self, file: str) -> bool:
        if "-packages/" in file:
            return re.split(r"[/.]", file.rpartition("-packages/")[2])[0] == self.env_package
        return not file.startswith((_STDLIB, _HOST, "<frozen"))

    def _is_safe_to_write(self, path: str) -> bool:
        is_device = path.startswith("/dev/") and not path.startswith("/dev/shm/")
        return is_device or is_under(path, "/proc", "/sys") or self._may_write(path)

    def _count_use(self, path: str, *, appends: bool) -> None:
        if self._is_safe_to_write(path) or CACHE_LOG_OR_LOCK.search(path):
            return
        if "/." in path and self.caller() != "env":  # a library's settings, in a hidden folder
            return
        slot, zero = hash(path) % _SLOTS, hash(path) & ~_COUNT_BITS
        if self._counters[slot] & ~_COUNT_BITS != zero:  # the slot was unused, or another path's
            self._counters[slot] = zero
            self.uses.pop(path, None)
        use = self.uses.pop(path, None) or _FileUse(self._counters[slot], _stamps(path))
        self._counters[slot] += 1
        use.expected_counter += 1
        use.only_appends &= appends
        self.uses[path] = use
        if len(self.uses) > _MAX_FILES:
            self.uses.pop(next(iter(self.uses)), None)


def _stamps(path: str) -> tuple[Stamp | None, ...]:
    """Return the stamps of a regular file and of its SQLite write-ahead log."""
    file = stamp(path)
    return file if file and stat.S_ISREG(file[MODE]) else None, wal_stamp(path)
