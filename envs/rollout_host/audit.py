"""Notices when this process connects, starts a process or writes a file."""

import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

_SENDS = {"socket.connect", "socket.sendto", "socket.sendmsg"}
_STARTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"}
_CHANGES = {"open", "sqlite3.connect", "os.mkdir", "os.remove", "os.rmdir", "os.truncate"}
_MOVES = {"os.rename", "os.link", "os.symlink"}
_EVENTS = {"socket.bind"} | _SENDS | _STARTS | _CHANGES | _MOVES


class Acts:
    """What the process has done since `clear`. Only Python's own calls are seen."""

    def __init__(self) -> None:
        self.connected = self.listened = self.started = False
        self.before_write: Callable[[str], None] | None = None

    def clear(self) -> None:
        self.connected = self.listened = self.started = False

    def note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _SENDS:
            self.connected |= arguments[1] is not None  # the host's own sends name no address
        elif event == "socket.bind":
            self.listened = True
        elif event in _STARTS:
            self.started = True
        elif self.before_write and (event != "open" or arguments[2] & os.O_ACCMODE):
            for path in arguments[: 2 if event in _MOVES else 1]:
                if isinstance(path, str | bytes | os.PathLike):
                    self.before_write(os.fsdecode(path))


@cache
def acts() -> Acts:
    """The first call adds an audit hook, which lasts as long as the process and its forks."""
    done = Acts()
    sys.addaudithook(lambda event, given: done.note(event, given) if event in _EVENTS else None)
    return done
