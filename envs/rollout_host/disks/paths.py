"""Compares paths, and lists folders so that any later change to them can be found."""

import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

Stamp = tuple[int, ...]
"""An entry's mode, size, ctime, inode and mtime. It is a plain tuple because many are made."""
MODE, SIZE, CTIME, INODE = range(4)
Listing = dict[str, Stamp]
"""The stamps of a folder's entries, by their paths relative to it."""
CLOCK_TICK_NS = 10**7
"""How far the clock that dates files may lag behind the system's."""


def is_under(path: str, *folders: str) -> bool:
    """Return whether a real path is one of the folders, or is inside one."""
    return f"{path}/".startswith(tuple([f"{each.rstrip('/')}/" for each in folders]))


def innermost(path: str, folders: Iterable[str]) -> str:
    """Return the deepest of the folders that a real path is under, or else an empty string."""
    return max((each for each in folders if is_under(path, each)), key=len, default="")


def list_folder(folder: str) -> list[str]:
    """Return the names in a folder, or none if it is gone or cannot be read."""
    with suppress(OSError):
        return os.listdir(folder)
    return []


def read_file(path: str) -> bytes:
    """Return a file's content. `pathlib` would make a new fork copy many more pages."""
    descriptor, parts = os.open(path, os.O_RDONLY), []
    try:
        while part := os.read(descriptor, 8192):
            parts.append(part)
    finally:
        os.close(descriptor)
    return b"".join(parts)


def try_lstat(path: str) -> os.stat_result | None:
    """Return an entry's status without following a link, or `None` if there is no such entry."""
    try:
        return os.lstat(path)
    except (OSError, ValueError):
        return None


def size_on_disk(status: os.stat_result) -> int:
    """Return a file's size without its holes, which take no room."""
    return min(status.st_size, status.st_blocks * 512)


def file_type(path: str) -> int | None:
    """Return an entry's type, such as `stat.S_IFREG`, or `None` if there is no such entry."""
    status = try_lstat(path)
    return status and stat.S_IFMT(status.st_mode)


def stamp(path: str, *, date_folders: bool = False) -> Stamp | None:
    """Return a value that changes whenever the entry does, or `None` if there is no such entry.

    Without `date_folders`, a folder's stamp is only its mode, so its contents do not affect it.
    """
    if not (status := try_lstat(path)):
        return None
    if stat.S_ISDIR(status.st_mode) and not date_folders:
        return status.st_mode, 0, 0, 0
    return status.st_mode, status.st_size, status.st_ctime_ns, status.st_ino, status.st_mtime_ns


def wal_stamp(database: str) -> Stamp | None:
    """Return the stamp of a database's write-ahead log, unless it is empty as a reader's is."""
    found = stamp(f"{database}-wal")
    return found if found and found[SIZE] else None


def walk(
    root: str, names: Iterable[str], skip: Callable[[str], bool] = lambda name: False
) -> Iterator[tuple[str, Stamp]]:
    """Yield the named entries of `root` and all below them, each folder before its contents."""
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        if not skip(name) and (found := stamp(f"{root}/{name}")):
            yield name, found
            if stat.S_ISDIR(found[MODE]):
                waiting += [f"{name}/{each}" for each in list_folder(f"{root}/{name}")]


def wait_for_tick(listing: Listing) -> None:
    """Wait until the files' clock has passed the listing's, so that any change alters a stamp."""
    newest = max((each[CTIME] for each in listing.values()), default=0)
    time.sleep(min(max(newest + CLOCK_TICK_NS - time.time_ns(), 0), CLOCK_TICK_NS) / 1e9)


def differences(before: Listing, after: Listing) -> list[str]:
    """Return the sorted names of the entries that were added, changed or removed."""
    return sorted({name for name, _ in before.items() ^ after.items()})
