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
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .copying import copy_data, look_up
from .namespaces import libc
from .sqlite_inodes import Record, is_database

Place = Callable[[str], str | None]
"""Gives the path of this process's own copy of a file, or `None` if it has none."""

_Lock = tuple[bytes, bytes, bytes, bytes]
_FOLDER = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC | getattr(os, "O_PATH", 0)
_SHARED_MAP = re.compile(rb"\n(\w+)-(\w+) (...)s (\w+) \S+ (\d+)")
_LOCK = re.compile(rb"lock:.* (POSIX|FLOCK|OFDLCK) +\w+ +(READ|WRITE) .* (\d+) (\w+)")
_MAP_FIXED = 0x10
_KCMP = {"x86_64": 312, "aarch64": 272}.get(os.uname().machine) if sys.platform == "linux" else None


def descriptors() -> dict[int, os.stat_result]:
    found = {}
    for number in map(int, os.listdir(_FOLDER)):
        with suppress(OSError):  # the listing's own
            found[number] = os.fstat(number)
    return found


def opened_since(before: dict[int, os.stat_result]) -> dict[int, os.stat_result]:
    return {
        number: it
        for number, it in descriptors().items()
        if not (number in before and os.path.samestat(it, before[number]))
    }


def path_of(number: int) -> str:
    if sys.platform == "linux":
        return os.readlink(f"{_FOLDER}/{number}")
    return os.fsdecode(fcntl.fcntl(number, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))


@contextmanager
def keeping_locks() -> Iterator[None]:
    """Read the env's files in this. Closing a file drops all the process's POSIX locks on it.

    Without its locks, SQLite's log would be removed by the next program to close the database.
    """
    files = (number for number, it in descriptors().items() if stat.S_ISREG(it.st_mode))
    locks = {number: _locks(os.getpid(), number) for number in files}
    try:
        yield
    finally:
        _take(locks)


class _File:
    """A descriptor of a file or a folder, as it was when this was made."""

    def __init__(self, number: int, found: os.stat_result) -> None:
        self.number, self.found, self.path = number, found, path_of(number)
        self.flags = fcntl.fcntl(number, fcntl.F_GETFL) & _KEPT_FLAGS
        self.writes = bool(self.flags & os.O_ACCMODE)
        self.is_deleted = _is_deleted(self.path) or not found.st_nlink
        self.offset = 0
        with suppress(OSError):  # O_PATH has none
            self.offset = os.lseek(number, 0, os.SEEK_CUR)
        self.twin = number
        """The first descriptor that shares this one's offset, as after `dup`."""

    def reopen(self, path: str) -> None:
        own = os.open(path, self.flags) if self.twin == self.number else os.dup(self.twin)
        if self.offset:
            os.lseek(own, self.offset, os.SEEK_SET)
        os.dup2(own, self.number, os.get_inheritable(self.number))
        os.close(own)


@dataclass(frozen=True)
class _Map:
    start: int
    size: int
    protection: int
    offset: int
    inode: int
    path: str

    def remap(self, path: str) -> None:
        number = os.open(path, os.O_RDWR if self.protection & mmap.PROT_WRITE else os.O_RDONLY)
        place = ctypes.c_void_p(self.start), ctypes.c_size_t(self.size)
        flags, offset = mmap.MAP_SHARED | _MAP_FIXED, ctypes.c_long(self.offset)
        call = ctypes.CFUNCTYPE(ctypes.c_void_p, use_errno=True)(("mmap", libc))
        address = call(*place, self.protection, flags, number, offset)
        os.close(number)
        if address != self.start:
            raise OSError(ctypes.get_errno(), "cannot map the file again", self.path)

    def save(self, number: int) -> None:
        """Write the memory to its place in a file."""
        os.ftruncate(number, max(os.fstat(number).st_size, self.offset + self.size))
        memory, done = memoryview((ctypes.c_char * self.size).from_address(self.start)), 0
        while self.protection and done < self.size:
            done += os.pwrite(number, memory[done:], self.offset + done)


class OpenFiles:
    """What is open or mapped when this is made is the host's, and is left as it is."""

    def __init__(self) -> None:
        self._before, self._maps_before = descriptors(), set(_shared_maps())
        self._owner = os.getpid()
        self._maps_seen: list[_Map] | None = None

    def leave(self, number: int) -> None:
        self._before[number] = os.fstat(number)

    def obstacle(self, may_write: Callable[[str], bool]) -> str | None:
        """Name what `moving` cannot give a fork, in words that follow "the env has".

        The next forks go by the maps that this finds, since listing them takes milliseconds.
        """
        self._maps_seen = self._maps()
        for file in self._files():
            if file.is_deleted or not file.writes or file.flags & os.O_APPEND:
                continue
            if not may_write(file.path):
                return f"a file that is open for writing ({file.path})"
            if is_database(file.number) and not _is_known_to_sqlite(file):
                return f"an open SQLite database that cannot be copied ({file.path})"
        for each in self._maps_seen:
            can_copy = _is_deleted(each.path) or may_write(each.path)
            if each.path.startswith("/SYSV") or (
                each.protection & mmap.PROT_WRITE and not can_copy
            ):
                return f"shared memory ({each.path})"
        return None

    @contextmanager
    def moving(self, place: Place, scratch: Callable[[], str]) -> Iterator[None]:
        """In a fork whose parent waits, go over to the files that the block sets up.

        `scratch` gives a folder for copies of deleted files. Both are called after the block.
        """
        files, directory = self._files(), _working_directory()
        maps, self._maps_seen = self._maps() if self._maps_seen is None else self._maps_seen, None
        locks = {file.number: _locks(self._owner, file.number) for file in files}
        self._owner = os.getpid()
        with ExitStack() as stack:
            records = {}
            for file in {it.path: it for it in files if stat.S_ISREG(it.found.st_mode)}.values():
                with suppress(OSError):
                    record = stack.enter_context(closing(Record(file.path, file.found)))
                    records[file.number] = record
            yield
            if directory and (own := place(directory)):
                os.chdir(own)
            copies = _copy_deleted(files, maps, scratch, stack)
            for file in files:
                if own := copies.get((file.path, file.found.st_ino)) or _own(file.path, place):
                    file.reopen(own)
                elif file.writes:  # all processes go on writing at one offset
                    self.leave(file.number)
                else:
                    with suppress(OSError):
                        file.reopen(f"{_FOLDER}/{file.number}")
            # A map for reading must come after any write has made the layer's copy of its file.
            for each in sorted(maps, key=lambda it: not it.protection & mmap.PROT_WRITE):
                if own := copies.get((each.path, each.inode)) or _own(each.path, place):
                    each.remap(own)
                else:
                    self._maps_before.add(each)
            for number, record in records.items():
                record.move_to(number)
        _take(locks)  # last, since closing a file drops its locks

    @contextmanager
    def following(self, old: str, new: str) -> Iterator[None]:
        """Keep hold of a file or a folder that the block moves by copying it."""
        files, directory = [it for it in self._files() if it.path == old], _working_directory()
        maps = [each for each in self._maps() if each.path == old]
        yield
        for file in files:
            file.reopen(new)
        for each in maps:
            each.remap(new)
        if directory == old:
            os.chdir(new)

    def _files(self) -> list[_File]:
        files: list[_File] = []
        for number, found in opened_since(self._before).items():
            if stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode):
                file = _File(number, found)
                twins = (it for it in files if it.path == file.path and _are_twins(it, file))
                file.twin = next(twins, file).number
                files.append(file)
        return files

    def _maps(self) -> list[_Map]:
        return [each for each in _shared_maps() if each not in self._maps_before]


def _own(path: str, place: Place) -> str | None:
    return None if _is_deleted(path) else place(path)


def _copy_deleted(
    files: list[_File], maps: list[_Map], scratch: Callable[[], str], stack: ExitStack
) -> dict[tuple[str, int], str]:
    """Copy the files that have no name, which include anonymous shared memory."""
    copies: dict[tuple[str, int], int] = {}

    def new_file() -> int:
        return stack.enter_context(tempfile.TemporaryFile(dir=scratch())).fileno()

    for file in files:
        key = file.path, file.found.st_ino
        if file.is_deleted and stat.S_ISREG(file.found.st_mode) and key not in copies:
            copies[key] = new_file()
            with open(f"{_FOLDER}/{file.number}", "rb", buffering=0) as source:
                copy_data(source.fileno(), copies[key])
    whole = set(copies)
    for each in maps:
        if _is_deleted(each.path) and (key := (each.path, each.inode)) not in whole:
            copies[key] = copies.get(key) or new_file()
            each.save(copies[key])
    return {key: f"{_FOLDER}/{number}" for key, number in copies.items()}


def _shared_maps() -> Iterator[_Map]:
    if sys.platform != "linux":
        return
    for start, end, modes, offset, inode in _SHARED_MAP.findall(
        Path("/proc/self/maps").read_bytes()
    ):
        first, last = int(start, 16), int(end, 16)
        protection = sum(1 << bit for bit, letter in enumerate(b"rwx") if letter in modes)
        path = os.readlink(f"/proc/self/map_files/{first:x}-{last:x}")
        yield _Map(first, last - first, protection, int(offset, 16), int(inode), path)


def _is_deleted(path: str) -> bool:
    return path.endswith(" (deleted)") and not look_up(path)


def _is_known_to_sqlite(file: _File) -> bool:
    with suppress(OSError), closing(Record(file.path, file.found)) as record:
        return record.is_in_use()
    return False


def _are_twins(one: _File, other: _File) -> bool:
    pid = os.getpid()
    return bool(_KCMP) and libc.syscall(_KCMP, pid, pid, 0, one.number, other.number) == 0


def _working_directory() -> str | None:
    with suppress(FileNotFoundError):
        return os.getcwd()
    return None


def _take(locks: dict[int, list[_Lock]]) -> None:
    for number, held in locks.items():
        for lock in held:
            with suppress(OSError):  # a fork's parent holds it, on a file that they share
                _lock(number, *lock)


def _locks(pid: int, number: int) -> list[_Lock]:
    with suppress(OSError):
        return _LOCK.findall(Path(f"/proc/{pid}/fdinfo/{number}").read_bytes())
    return []


def _lock(number: int, kind: bytes, access: bytes, first: bytes, last: bytes) -> None:
    if kind == b"FLOCK":
        fcntl.flock(number, fcntl.LOCK_NB | (fcntl.LOCK_SH if access == b"READ" else fcntl.LOCK_EX))
        return
    size = 0 if last == b"EOF" else int(last) - int(first) + 1
    mode = fcntl.F_RDLCK if access == b"READ" else fcntl.F_WRLCK
    command = fcntl.F_SETLK if kind == b"POSIX" else fcntl.F_OFD_SETLK
    fcntl.fcntl(number, command, struct.pack("hhqqi4x", mode, os.SEEK_SET, int(first), size, 0))
