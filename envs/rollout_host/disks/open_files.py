"""Gives a fork its own working directory, open files and mapped files."""

import ctypes
import fcntl
import mmap
import os
import re
import stat
import struct
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .copying import copy_data
from .namespaces import libc
from .paths import try_lstat
from .sqlite_inodes import InodeRecord, is_database

_FD_FOLDER = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC | getattr(os, "O_PATH", 0)
_SHARED_MAP = re.compile(rb"\n(\w+)-(\w+) (...)s (\w+) \S+ (\d+)")
_LOCK = re.compile(rb"lock:.* (POSIX|FLOCK|OFDLCK) +\w+ +(READ|WRITE) .* (\d+) (\w+)")
_MAP_FIXED = 0x10
_SYS_KCMP = sys.platform == "linux" and {"x86_64": 312, "aarch64": 272}.get(os.uname().machine)


def descriptors() -> dict[int, os.stat_result]:
    """Return the status of each of this process's open descriptors."""
    found = {}
    for fd in map(int, os.listdir(_FD_FOLDER)):
        with suppress(OSError):  # the descriptor that made the listing is closed by now
            found[fd] = os.fstat(fd)
    return found


def close_all_but(*kept: int) -> None:
    for fd in set(map(int, os.listdir(_FD_FOLDER))) - set(kept):
        with suppress(OSError):
            os.close(fd)


def opened_since(before: dict[int, os.stat_result]) -> dict[int, os.stat_result]:
    """Return the descriptors that were not open, on the same file, in an earlier `descriptors`."""
    now = descriptors().items()
    return {fd: it for fd, it in now if fd not in before or not os.path.samestat(it, before[fd])}


def path_of(fd: int) -> str:
    if sys.platform == "linux":
        return os.readlink(f"{_FD_FOLDER}/{fd}")
    return os.fsdecode(fcntl.fcntl(fd, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))


@contextmanager
def keeping_locks(fds: Iterable[int] | None = None, holder: int | None = None) -> Iterator[None]:
    """After the block, take again the locks that a process now holds on some of its descriptors.

    By default those are all of this process's. Closing any descriptor of a file drops the POSIX
    locks on it, and SQLite's log would then be removed by the next program to close the database.
    """
    if fds is None:
        fds = [fd for fd, status in descriptors().items() if stat.S_ISREG(status.st_mode)]
    locks = []
    for fd in fds:
        with suppress(OSError):
            described = Path(f"/proc/{holder or os.getpid()}/fdinfo/{fd}").read_bytes()
            locks += [(fd, lock) for lock in _LOCK.findall(described)]
    try:
        yield
    finally:
        for fd, lock in locks:
            with suppress(OSError):  # a fork's parent holds it, on a file that they share
                _acquire_lock(fd, *lock)


class _OpenFile:
    """The state of a descriptor of a file or folder, from which it can be opened again."""

    def __init__(self, fd: int, status: os.stat_result) -> None:
        self.fd, self.status, self.path = fd, status, path_of(fd)
        self.flags = fcntl.fcntl(fd, fcntl.F_GETFL) & _KEPT_FLAGS
        self.writes = bool(self.flags & os.O_ACCMODE)
        self.is_deleted = _is_deleted(self.path) or not status.st_nlink
        self.offset = 0
        with suppress(OSError):  # O_PATH has none
            self.offset = os.lseek(fd, 0, os.SEEK_CUR)
        self.first_duplicate = fd
        """The first descriptor that shares this one's offset, as after `dup`."""

    def reopen(self, path: str) -> None:
        is_first = self.first_duplicate == self.fd
        own = os.open(path, self.flags) if is_first else os.dup(self.first_duplicate)
        if self.offset:
            os.lseek(own, self.offset, os.SEEK_SET)
        os.dup2(own, self.fd, os.get_inheritable(self.fd))
        os.close(own)


@dataclass(frozen=True)
class _SharedMap:
    """A region of memory that is mapped with MAP_SHARED, which a fork does not copy."""

    start: int
    size: int
    protection: int
    offset: int
    inode: int
    path: str

    @property
    def is_writable(self) -> bool:
        return bool(self.protection & mmap.PROT_WRITE)

    def reopen(self, path: str) -> None:
        fd = os.open(path, os.O_RDWR if self.is_writable else os.O_RDONLY)
        region = ctypes.c_void_p(self.start), ctypes.c_size_t(self.size)
        flags, offset = mmap.MAP_SHARED | _MAP_FIXED, ctypes.c_long(self.offset)
        call = ctypes.CFUNCTYPE(ctypes.c_void_p, use_errno=True)(("mmap", libc))
        address = call(*region, self.protection, flags, fd, offset)
        os.close(fd)
        if address != self.start:
            raise OSError(ctypes.get_errno(), "cannot map the file again", self.path)

    def save(self, fd: int) -> None:
        """Write the region's content to a file, at the region's offset."""
        os.ftruncate(fd, max(os.fstat(fd).st_size, self.offset + self.size))
        memory, done = memoryview((ctypes.c_char * self.size).from_address(self.start)), 0
        while self.protection and done < self.size:
            done += os.pwrite(fd, memory[done:], self.offset + done)


class OpenFiles:
    """Tracks the env's open files and shared maps, so that a fork can have its own.

    What is already open or mapped when this is made belongs to the host, and is ignored.
    """

    def __init__(self) -> None:
        self._ignored, self._ignored_maps = descriptors(), set(_shared_maps())
        self._lock_owner = os.getpid()
        self._cached_maps: list[_SharedMap] | None = None
        self._has_none = False

    def ignore(self, fd: int) -> None:
        """Let forks go on sharing a descriptor."""
        self._ignored[fd] = os.fstat(fd)

    def fork_obstacle(self, may_write: Callable[[str], bool]) -> str | None:
        """Describe what `reopening` cannot give a fork, in words that follow "the env has".

        The next forks use the maps that this finds, since listing them takes milliseconds. If
        there are no files either, they look for none.
        """
        files, self._cached_maps = self._files(), self._maps()
        self._has_none = not (files or self._cached_maps)
        for file in files:
            if file.is_deleted or not file.writes or file.flags & os.O_APPEND:
                continue
            if not may_write(file.path):
                return f"a file that is open for writing ({file.path})"
            if is_database(file.fd) and not _is_known_to_sqlite(file):
                return f"an open SQLite database that cannot be copied ({file.path})"
        for each in self._cached_maps:
            can_copy = _is_deleted(each.path) or may_write(each.path)
            if each.path.startswith("/SYSV") or (each.is_writable and not can_copy):
                return f"shared memory ({each.path})"
        return None

    @contextmanager
    def reopening(
        self, is_private: Callable[[str], bool], scratch: Callable[[], str]
    ) -> Iterator[None]:
        """In a fork whose parent waits, reopen the files once the block has made private ones.

        `is_private` says whether a path now leads to this process's own file, and `scratch` returns
        a folder for copies of deleted files. Both are called after the block.
        """

        def own_path(path: str, inode: int) -> str | None:
            is_own = not _is_deleted(path) and is_private(path)
            return copies.get((path, inode), path if is_own else None)

        files, directory = [] if self._has_none else self._files(), working_directory()
        maps = self._maps() if self._cached_maps is None else self._cached_maps
        self._cached_maps, self._has_none = None, False
        parent, self._lock_owner = self._lock_owner, os.getpid()
        with keeping_locks([file.fd for file in files], parent), ExitStack() as stack:
            records = {}
            for file in {it.path: it for it in files if stat.S_ISREG(it.status.st_mode)}.values():
                with suppress(OSError):
                    record = stack.enter_context(closing(InodeRecord(file.path, file.status)))
                    records[file.fd] = record
            yield
            if directory and is_private(directory):
                os.chdir(directory)
            copies = _copy_deleted(files, maps, scratch, stack)
            for file in files:
                if own := own_path(file.path, file.status.st_ino):
                    file.reopen(own)
                elif file.writes:  # all processes go on writing at one offset
                    self.ignore(file.fd)
                else:  # a real file that is only read just needs an offset of its own
                    with suppress(OSError):
                        file.reopen(f"{_FD_FOLDER}/{file.fd}")
            # Writable maps go first, so that a read-only map sees the layer's copy of their file.
            for each in sorted(maps, key=lambda it: not it.is_writable):
                if own := own_path(each.path, each.inode):
                    each.reopen(own)
                else:
                    self._ignored_maps.add(each)
            for fd, record in records.items():
                record.move_to(fd)

    @contextmanager
    def following_move(self, old: str, new: str) -> Iterator[None]:
        """Point descriptors, maps and the working directory at `new` once the block has made it."""
        moved: list[_OpenFile | _SharedMap] = [*self._files(), *self._maps()]
        directory = working_directory()
        yield
        for each in moved:
            if each.path == old:
                each.reopen(new)
        if directory == old:
            os.chdir(new)

    def _files(self) -> list[_OpenFile]:
        files: list[_OpenFile] = []
        for fd, status in opened_since(self._ignored).items():
            if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
                file = _OpenFile(fd, status)
                duplicates = (other for other in files if _share_an_offset(other, file))
                file.first_duplicate = next(duplicates, file).fd
                files.append(file)
        return files

    def _maps(self) -> list[_SharedMap]:
        return [each for each in _shared_maps() if each not in self._ignored_maps]


def _copy_deleted(
    files: list[_OpenFile], maps: list[_SharedMap], scratch: Callable[[], str], stack: ExitStack
) -> dict[tuple[str, int], str]:
    """Copy deleted files and anonymous shared memory, and return the copies by path and inode."""
    copies: dict[tuple[str, int], int] = {}

    def new_file() -> int:
        return stack.enter_context(tempfile.TemporaryFile(dir=scratch())).fileno()

    for file in files:
        key = file.path, file.status.st_ino
        if file.is_deleted and stat.S_ISREG(file.status.st_mode) and key not in copies:
            copies[key] = new_file()
            with open(f"{_FD_FOLDER}/{file.fd}", "rb", buffering=0) as source:
                copy_data(source.fileno(), copies[key])
    from_descriptors = set(copies)
    for each in maps:
        if _is_deleted(each.path) and (key := (each.path, each.inode)) not in from_descriptors:
            copies[key] = copies.get(key) or new_file()
            each.save(copies[key])
    return {key: f"{_FD_FOLDER}/{fd}" for key, fd in copies.items()}


def _shared_maps() -> Iterator[_SharedMap]:
    if sys.platform != "linux":
        return
    listed = Path("/proc/self/maps").read_bytes()
    for start, end, modes, offset, inode in _SHARED_MAP.findall(listed):
        first, last = int(start, 16), int(end, 16)
        protection = sum(1 << bit for bit, letter in enumerate(b"rwx") if letter in modes)
        path = os.readlink(f"/proc/self/map_files/{first:x}-{last:x}")
        yield _SharedMap(first, last - first, protection, int(offset, 16), int(inode), path)


def _is_deleted(path: str) -> bool:
    return path.endswith(" (deleted)") and not try_lstat(path)


def _is_known_to_sqlite(file: _OpenFile) -> bool:
    with suppress(OSError), closing(InodeRecord(file.path, file.status)) as record:
        return record.is_in_use()
    return False


def _share_an_offset(one: _OpenFile, other: _OpenFile) -> bool:
    if one.path != other.path or not _SYS_KCMP:
        return False
    return not libc.syscall(_SYS_KCMP, os.getpid(), os.getpid(), 0, one.fd, other.fd)


def working_directory() -> str | None:
    with suppress(FileNotFoundError):
        return os.getcwd()
    return None


def _acquire_lock(fd: int, kind: bytes, access: bytes, first: bytes, last: bytes) -> None:
    if kind == b"FLOCK":
        fcntl.flock(fd, fcntl.LOCK_NB | (fcntl.LOCK_SH if access == b"READ" else fcntl.LOCK_EX))
        return
    size = 0 if last == b"EOF" else int(last) - int(first) + 1
    mode = fcntl.F_RDLCK if access == b"READ" else fcntl.F_WRLCK
    command = fcntl.F_SETLK if kind == b"POSIX" else fcntl.F_OFD_SETLK
    fcntl.fcntl(fd, command, struct.pack("hhqqi4x", mode, os.SEEK_SET, int(first), size, 0))
