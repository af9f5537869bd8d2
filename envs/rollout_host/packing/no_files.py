"""Finds a file that a packed env has left behind, which its neighbours would then see."""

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
        self._refusal: CannotPack | None = None
        self._may_have_written, self._bytes_written = False, bytes_written()
        auditor().listeners.append(self)

    def refusal(self) -> CannotPack | None:
        """Return the error for all replies from now on, if there is a file other than a log."""
        if self._refusal:
            return self._refusal
        with auditor().paused():
            before, self._bytes_written = self._bytes_written, bytes_written()
        if self._may_have_written or before != self._bytes_written:
            with keeping_locks():
                names = [it for it in self._disk.written() if not CACHE_LOG_OR_LOCK.search(it)]
            self._may_have_written = False
            if names:
                self._refusal = CannotPack(
                    f"it writes {names[0][:200]!r}, which all its sessions would see"
                )
        return self._refusal

    def on_write(self, path: str, kind: WriteKind) -> None:
        self._may_have_written = True

    def on_command(self, command: str, folder: str) -> None:
        self._may_have_written = True
