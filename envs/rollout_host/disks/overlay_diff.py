"""Finds the entries of an overlay mount that differ from those of its lower layers."""

import filecmp
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .paths import file_type, list_folder, try_lstat

# An upper folder with one of these attributes does not show the lower folder of the same name.
_NOT_MERGED = (".overlay.opaque", ".overlay.redirect")
_MAX_CHECKSUM_BYTES = 2**20


def changed_paths(upper: str, now: str, before: str) -> Iterator[str]:
    """Yield the paths in the mount `now` that differ from the folder `before`, except bytecode.

    Only the names in `upper`, the mount's top layer, are compared, unless a folder was replaced.
    """
    waiting = [("", [upper], True, True)]
    while waiting:
        folder, roots, exists, existed = waiting.pop()
        names = {name for root in roots for name in list_folder(root + folder)}
        for name in names - {"__pycache__"}:
            path = f"{folder}/{name}"
            new = try_lstat(now + path) if exists else None
            old = try_lstat(before + path) if existed else None
            is_folder, was_folder = (bool(it and stat.S_ISDIR(it.st_mode)) for it in (new, old))
            if (new or old) and not (new and old and _are_same(now + path, before + path)):
                yield now + path
            if is_folder and was_folder and roots == [upper] and _is_merged(upper + path):
                waiting.append((path, roots, True, True))
            elif is_folder or was_folder:
                both = [now] * is_folder + [before] * was_folder
                waiting.append((path, both, is_folder, was_folder))


def fingerprint(path: str) -> object:
    """Return a value that changes when the file does. Unlike a stamp, a copy has the same one."""
    if not (status := try_lstat(path)) or stat.S_ISDIR(status.st_mode):
        return status and status.st_mode
    # The time is not enough, since two writes may fall in one tick of the clock.
    is_small = stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_CHECKSUM_BYTES
    checksum = zlib.crc32(Path(path).read_bytes()) if is_small else None
    return status.st_mode, status.st_size, status.st_mtime_ns, checksum


def _are_same(one: str, other: str) -> bool:
    with suppress(OSError):
        if fingerprint(one) == fingerprint(other):
            is_large = file_type(one) == stat.S_IFREG and os.path.getsize(one) > _MAX_CHECKSUM_BYTES
            return not is_large or filecmp.cmp(one, other, shallow=False)
    return False


def _is_merged(folder: str) -> bool:
    return not any(name.endswith(_NOT_MERGED) for name in os.listxattr(folder))
