"""The host's audit hook, which reports this process's sockets, subprocesses and file accesses.

Python raises an audit event just before each such call, so a listener can refuse the call by
raising an error. What a C library or a subprocess does is not seen.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from operator import methodcaller
from typing import Any, Literal, TypeAlias
from urllib.parse import unquote

WriteKind: TypeAlias = Literal["append", "update", "replace", "attributes"]
"""How a path is written: "append" and "update" open a file and keep its content, "replace" makes,
empties, renames or removes an entry, and "attributes" sets only its mode or times."""

_SENDS = {"socket.connect", "socket.sendto", "socket.sendmsg"}
_STARTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"}
_COMMANDS = {"subprocess.Popen", "os.system", "os.posix_spawn", "os.exec"}
# For each event, the positions of the paths that it changes, each with that of its `dir_fd`.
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
_FILE_EVENTS = {"open", "sqlite3.connect", "exec", "tempfile.mkstemp", "tempfile.mkdtemp"}
_FILE_EVENTS |= {*_CHANGES, *_COMMANDS}
_EVENTS = {"socket.bind"} | _SENDS | _STARTS | _FILE_EVENTS
_READ_ONLY_QUERY = re.compile(r"(^|&)(mode=ro|immutable=(1|true|yes|on))(&|$)")


class FileListener:
    """A base class for code that is told of each file access just before it happens."""

    def on_read(self, name: str) -> None:
        """Handle an open for reading. `name` is as the caller gave it, and may be relative."""

    def on_write(self, path: str, kind: WriteKind) -> None:
        """Handle a change to a real path."""

    def on_database(self, path: str, *, is_read_only: bool) -> None:
        """Handle a SQLite connection to a real path."""
        if not is_read_only:
            self.on_write(path, "update")

    def on_command(self, command: str, folder: str) -> None:
        """Handle the start of a command in a working directory."""

    def on_exec(self, file: str) -> None:
        """Handle the execution of Python code from a file, as by an import."""

    def on_temporary(self, name: str) -> None:
        """Handle the random name that `tempfile` has chosen for a new file or folder."""


class Auditor:
    """Records whether this process has used a socket or started a process, and calls listeners."""

    def __init__(self) -> None:
        self.listeners: list[FileListener] = []
        self._is_paused = False
        self.clear()

    def clear(self) -> None:
        """Forget the sockets and processes that have been seen so far."""
        self.connected = self.opened_port = self.started_process = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hide the block's file accesses, which are the host's own, from the listeners."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def handle(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Record an audit event, and pass it to the listeners if it concerns files."""
        if event in _SENDS:
            self.connected |= arguments[1] is not None  # the host's own sends name no address
        elif event == "socket.bind":
            self.opened_port = True
        elif event in _STARTS:
            self.started_process = True
        if event in _FILE_EVENTS and not self._is_paused:
            # The path may be a descriptor, or relative to a working directory that is gone.
            with suppress(TypeError, ValueError, FileNotFoundError):
                for call in _calls_for(event, arguments):
                    for listener in self.listeners:
                        call(listener)


@cache
def auditor() -> Auditor:
    """Return the process's auditor. The first call adds its hook, which forks inherit."""
    made = Auditor()
    sys.addaudithook(lambda event, given: made.handle(event, given) if event in _EVENTS else None)
    return made


def _calls_for(event: str, arguments: tuple[Any, ...]) -> Iterator[Callable[[FileListener], None]]:
    """Translate an audit event into calls of a listener's methods."""
    if event == "open":
        name, flags = os.fsdecode(arguments[0]), arguments[2]
        if flags & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC):
            yield methodcaller("on_write", os.path.realpath(name), _kind_of_open(flags))
        else:
            yield methodcaller("on_read", name)
    elif event == "sqlite3.connect":
        name, query = os.fsdecode(arguments[0]), ""
        if name and ":memory:" not in name and "mode=memory" not in name:
            if name.startswith("file:"):
                quoted, _, query = name.removeprefix("file:").partition("?")
                name = unquote(quoted)
            is_read_only = bool(_READ_ONLY_QUERY.search(query))
            yield methodcaller("on_database", os.path.realpath(name), is_read_only=is_read_only)
    elif event in _COMMANDS:
        words = map(os.fsdecode, arguments if event == "os.system" else arguments[1])
        folder = arguments[2] if event == "subprocess.Popen" else None
        yield methodcaller("on_command", " ".join(words), os.fsdecode(folder or "."))
    elif event in _CHANGES:
        kind = "attributes" if event in ("os.chmod", "os.utime") else "replace"
        for path in _changed_paths(event, arguments):
            yield methodcaller("on_write", path, kind)
    elif event == "exec":
        yield methodcaller("on_exec", getattr(arguments[0], "co_filename", ""))
    else:
        yield methodcaller("on_temporary", os.path.basename(os.fsdecode(arguments[0])))


def _kind_of_open(flags: int) -> WriteKind:
    if flags & (os.O_TRUNC | os.O_EXCL) or not flags & os.O_ACCMODE:
        return "replace"
    return "append" if flags & os.O_APPEND and flags & os.O_WRONLY else "update"


def _changed_paths(event: str, arguments: tuple[Any, ...]) -> Iterator[str]:
    for index, dir_fd in _CHANGES[event].items():
        name = os.fsdecode(arguments[index])
        if dir_fd is None or arguments[dir_fd] in (None, -1) or os.path.isabs(name):
            folder, last = os.path.split(os.path.abspath(name))
            path = os.path.join(os.path.realpath(folder), last)  # a link is changed, not followed
            # `mkdir` changes nothing if the path exists, and most other calls if it does not.
            if event in ("os.rename", "os.link", "os.symlink") or (
                os.path.lexists(path) != (event == "os.mkdir")
            ):
                yield path
