"""Lists a folder so that any change shows, and makes one folder match another."""

import os
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from .copying import names_in

Stamp = tuple[int, ...]
"""An entry's mode, and unless it is a folder, its size, ctime, inode and mtime."""
MODE, SIZE, CTIME, INODE = range(4)
Listing = dict[str, Stamp]
TICK_NS = 10**7
"""How far the clock that dates files may lag."""


def stamp(path: str) -> Stamp | None:
    try:
        it = os.lstat(path)
    except (OSError, ValueError):
        return None
    if stat.S_ISDIR(it.st_mode):
        return it.st_mode, 0, 0, 0
    return it.st_mode, it.st_size, it.st_ctime_ns, it.st_ino, it.st_mtime_ns


def walk(
    root: str, names: Iterable[str], skips: Callable[[str], bool] = lambda name: False
) -> Iterator[tuple[str, Stamp]]:
    """Yield the named entries of `root` and all below them, each folder before its contents."""
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        if not skips(name) and (found := stamp(f"{root}/{name}")):
            yield name, found
            if stat.S_ISDIR(found[MODE]):
                waiting += [f"{name}/{each}" for each in names_in(f"{root}/{name}")]


def settle(listing: Listing) -> Listing:
    """Wait until the files' clock has moved on, so that no later change can keep a stamp."""
    newest = max((each[CTIME] for each in listing.values()), default=0)
    time.sleep(min(max(newest + TICK_NS - time.time_ns(), 0), TICK_NS) / 1e9)
    return listing


def differences(before: Listing, after: Listing) -> list[str]:
    return sorted({name for name, _ in before.items() ^ after.items()})


def copy(source: str, target: str, wanted: Listing) -> None:
    """Copy the listed entries, except sockets and pipes. `target` has none of the files yet."""
    folders = []
    for name, found in wanted.items():
        if stat.S_ISDIR(found[MODE]):
            os.makedirs(f"{target}/{name}", exist_ok=True)
            folders.append(name)
        elif stat.S_ISREG(found[MODE]) or stat.S_ISLNK(found[MODE]):
            with suppress(FileNotFoundError):  # it was removed after it was listed
                shutil.copy2(f"{source}/{name}", f"{target}/{name}", follow_symlinks=False)
    for name in folders:  # last, since it may be read-only
        os.chmod(f"{target}/{name}", stat.S_IMODE(wanted[name][MODE]))
