"""Finds a file that a packed env has left behind, which its neighbours would then see."""

import os

from ..audit import FileListener, WriteKind, auditor
from ..disks.base import Disk
from ..disks.conflicts import CACHE_LOG_OR_LOCK
from ..disks.open_files import keeping_locks
from ..instance import CannotPack
from ..process_tree import bytes_written


class NoFiles(FileListener):
    """Lists the process's private files only after something may have written one."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._found: list[str] = []
        self._real: set[str] = set()  # the paths written outside the private and the shared ones
        self._may_have_written, self._bytes_written = False, bytes_written()
        auditor().listeners.append(self)

    def check(self) -> None:
        """Raise `CannotPack` if there is or has been a file other than a log, cache or lock."""
        with auditor().paused():
            before, self._bytes_written = self._bytes_written, bytes_written()
        if not self._found and (self._may_have_written or before != self._bytes_written):
            with keeping_locks():
                names = [*self._disk.written(), *filter(os.path.isfile, self._real)]
            self._found = [each for each in names if not CACHE_LOG_OR_LOCK.search(each)]
            self._may_have_written, self._real = False, set()
        if self._found:
            raise CannotPack(f"it writes {self._found[0][:200]!r}, which other sessions would see")

    def on_write(self, path: str, kind: WriteKind) -> None:
        self._may_have_written = True
        if not (path.startswith(("/dev/", "/proc/")) or self._disk.may_write(path)):
            self._real.add(path)

    def on_command(self, command: str, folder: str) -> None:
        self._may_have_written = True
