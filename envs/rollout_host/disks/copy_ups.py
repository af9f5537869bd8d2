"""An overlay copies all of a file when it is opened for writing, for which there may be no room."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from .conflicts import Meetings, split_database_name
from .copying import look_up

_NOT_WRITTEN = re.compile("mode=(ro|memory)|immutable=(1|true|yes|on)")


class CopyUps(Meetings):
    """Also gives `before_copy` the name and size of a file that Python or SQLite opens to write."""

    def __init__(
        self,
        is_private: Callable[[str], bool],
        shared: Sequence[str],
        before_copy: Callable[[str, int], None],
    ) -> None:
        self._before_copy = before_copy
        super().__init__(is_private, shared)

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if name := _opened(event, arguments):
            with suppress(OSError):  # it is a new file
                self._before_copy(name, _size(os.stat(name)))
        super()._note(event, arguments)


def largest_file(folder: str) -> tuple[int, str]:
    paths = (f"{top}/{name}" for top, _, names in os.walk(folder) for name in names)
    return max(((_size(found), it) for it in paths if (found := look_up(it))), default=(0, folder))


def _opened(event: str, arguments: tuple[Any, ...]) -> str | None:
    if event == "open":
        keeps_content = arguments[2] & os.O_ACCMODE and not arguments[2] & (os.O_TRUNC | os.O_EXCL)
        return os.fsdecode(arguments[0]) if keeps_content else None
    if event != "sqlite3.connect":
        return None
    path, query = split_database_name(os.fsdecode(arguments[0]))
    return None if _NOT_WRITTEN.search(query) else path


def _size(status: os.stat_result) -> int:
    return min(status.st_size, status.st_blocks * 512)  # holes are not copied
