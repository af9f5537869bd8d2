"""Stops the run if two episodes write one file outside their private folders."""

import inspect
import mmap
import os
import re
import stat
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import unquote

from .base import SharedFile
from .copying import is_under
from .paths import MODE, SIZE, Stamp, stamp

NO_STATE = re.compile(r"cache|torchinductor|(?<![a-z])(logs?|locks?)(?![a-z])|-shm$", re.IGNORECASE)
"""Finds the paths of caches, logs and locks, which programs expect to share."""
WORD = re.compile(r"[\w./~+@%-]+")
"""Finds what may be a path, in a command or in source code."""

_SLOTS, _COUNT = 2**17, 2**24 - 1
_MOST_FILES, _MOST_WORDS = 256, 2000
_STDLIB, _HOST = os.path.dirname(sysconfig.__file__), os.path.dirname(os.path.dirname(__file__))
_PROBES = f"{_STDLIB}/platform.py", f"{_STDLIB}/ctypes/util.py"  # they choose their own commands
# For each audit event, which arguments are paths that it changes, with those of their `dir_fd`s.
_CHANGES: dict[str, dict[int, int | None]] = {
    "os.chmod": {0: 2},
    "os.link": {1: 3},
    "os.mkdir": {0: 2},
    "os.remove": {0: 1},
    "os.rename": {0: 2, 1: 3},
    "os.rmdir": {0: 1},
    "os.symlink": {1: 2},
    "os.truncate": {0: None},
    "os.utime": {0: 3},
    "shutil.rmtree": {0: 1},
}
_COMMANDS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec")


@dataclass
class _Use:
    count: int
    """What the file's counter reads if no other episode has used it since this one first did."""
    first: tuple[Stamp | None, ...]
    is_state: bool = False
    """Whether the episode does more than append to it."""


class Meetings:
    """Make it in the master, before the import. It watches for as long as the process lives."""

    _EVENTS = frozenset({"open", "sqlite3.connect", *_CHANGES, *_COMMANDS})

    def __init__(self, is_private: Callable[[str], bool], shared: Sequence[str]) -> None:
        self._is_private, self._shared = is_private, (*shared, "/proc", "/sys")
        # Shared by all episodes: in each slot, a path's hash and how often it has been used.
        self._counters = memoryview(mmap.mmap(-1, 8 * _SLOTS)).cast("q")
        self._uses: dict[str, _Use] = {}
        self._is_paused = False
        self.package = ""
        """The env's own package, if that may be installed among the libraries."""

        events = self._EVENTS

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in events and not self._is_paused:
                # A descriptor in place of a path, or a working directory that is gone.
                with suppress(TypeError, ValueError, FileNotFoundError):
                    self._note(event, arguments)

        sys.addaudithook(hook)

    def begin(self) -> None:
        """Start a new episode."""
        self._uses = {}

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Overlook the host's own writes."""
        was, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was

    def check(self, request: bytes) -> None:
        """Raise `SharedFile` if a file that this and another episode have used has changed."""
        for path, use in list(self._uses.items()):
            count = self._counters[hash(path) % _SLOTS]
            is_crowded = count != use.count and count | _COUNT == use.count | _COUNT
            if is_crowded and use.is_state and use.first != _state_of(path):
                raise SharedFile(
                    f"the env writes {path}, and another episode wrote it at the same time, so one "
                    "could change the other's result. Keep such state in a relative path or in a "
                    f"file from `tempfile`; or if episodes may all write it, give --share {path}"
                )

    def asker(self) -> Literal["env", "logging", "library"]:
        """Say whose code chose to make the present call. The host counts as a library."""
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            file = frame.f_code.co_filename
            if self._is_envs(file):
                return "env"
            if file.startswith(f"{_STDLIB}/logging/"):
                return "logging"
            is_installed = "-packages/" in file and not file.startswith(_HOST)
            if is_installed or "importlib" in file or file in _PROBES:
                break
        return "library"

    def _is_envs(self, file: str) -> bool:
        if "-packages/" in file:
            return re.split(r"[/.]", file.rpartition("-packages/")[2])[0] == self.package
        return not file.startswith((_STDLIB, _HOST, "<frozen"))

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            name, flags = os.fsdecode(arguments[0]), arguments[2]
            if flags & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC):
                appends = flags & (os.O_APPEND | os.O_ACCMODE) == os.O_APPEND | os.O_WRONLY
                self._on_write(os.path.realpath(name), appends=appends)
            else:
                self._on_read(name)
        elif event == "sqlite3.connect":
            name = os.fsdecode(arguments[0])
            if name and ":memory:" not in name and "mode=memory" not in name:
                file, query = split_database_name(name)
                is_read_only = bool({"mode=ro", "immutable=1"} & {*query.split("&")})
                self._on_database(os.path.realpath(file), is_read_only=is_read_only)
        elif event in _COMMANDS:
            words = arguments if event == "os.system" else arguments[1]
            folder = arguments[2] if event == "subprocess.Popen" else None
            self._on_command(" ".join(map(os.fsdecode, words)), os.fsdecode(folder or "."))
        else:
            for index, dir_fd in _CHANGES[event].items():
                if dir_fd is None or arguments[dir_fd] in (None, -1):
                    self._on_change(event, os.fsdecode(arguments[index]))

    def _on_change(self, event: str, name: str) -> None:
        folder, last = os.path.split(os.path.abspath(name))
        path = os.path.join(os.path.realpath(folder), last)  # a link is changed, not followed
        # These fail by themselves if the path is not there, and `mkdir` if it is.
        if event in ("os.rename", "os.link", "os.symlink") or (
            os.path.lexists(path) != (event == "os.mkdir")
        ):
            self._on_write(path)

    def _on_command(self, command: str, folder: str) -> None:
        for word in WORD.findall(os.path.expandvars(command))[:_MOST_WORDS]:
            if "/" in (name := os.path.join(folder, os.path.expanduser(word))).removeprefix("./"):
                self._on_mention(os.path.realpath(name))

    def _on_database(self, path: str, *, is_read_only: bool) -> None:
        self._on_mention(path) if is_read_only or os.path.exists(path) else self._on_write(path)

    def _on_read(self, name: str) -> None:
        if self._uses and (use := self._uses.get(os.path.realpath(name))):
            use.is_state = True

    def _on_mention(self, path: str) -> None:
        """SQLite or a subprocess is given the path, and may or may not write it."""
        self._count(path, is_state=True)

    def _on_write(self, path: str, *, appends: bool = False) -> None:
        self._count(path, is_state=not appends)

    def _is_free(self, path: str) -> bool:
        """Say whether writing there needs no watching."""
        is_device = path.startswith("/dev/") and not path.startswith("/dev/shm/")
        return is_device or is_under(path, *self._shared) or self._is_private(path)

    def _count(self, path: str, *, is_state: bool) -> None:
        if self._is_free(path) or NO_STATE.search(path):
            return
        if "/." in path and self.asker() != "env":  # a library's settings, in a hidden folder
            return
        slot, none = hash(path) % _SLOTS, hash(path) & ~_COUNT
        if self._counters[slot] & ~_COUNT != none:
            self._counters[slot] = none
            self._uses.pop(path, None)
        use = self._uses.pop(path, None) or _Use(self._counters[slot], _state_of(path))
        self._counters[slot] += 1
        use.count += 1
        use.is_state |= is_state
        self._uses[path] = use
        if len(self._uses) > _MOST_FILES:
            self._uses.pop(next(iter(self._uses)), None)


def split_database_name(name: str) -> tuple[str, str]:
    """Return the path in a name that SQLite is given, and the query if that name is a URI."""
    if not name.startswith("file:"):
        return name, ""
    path, _, query = name.removeprefix("file:").partition("?")
    return unquote(path), query


def _state_of(path: str) -> tuple[Stamp | None, ...]:
    """With SQLite's log of changes, which even a reader makes, but leaves empty."""
    file, log = stamp(path), stamp(f"{path}-wal")
    return file if file and stat.S_ISREG(file[MODE]) else None, log if log and log[SIZE] else None
