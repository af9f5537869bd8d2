"""What an overlay shows that differs from its lower layers."""

import filecmp
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .copying import kind_of, look_up, names_in

_NOT_MERGED = (".overlay.opaque", ".overlay.redirect")
_SMALL = 2**20


def changes(upper: str, now: str, before: str) -> Iterator[str]:
    """Yield paths under `now`. Only the names in `upper` can differ, unless a folder was replaced.

    Python's bytecode is left out.
    """
    waiting = [("", [upper], True, True)]
    while waiting:
        folder, listed, is_there, was_there = waiting.pop()
        for name in {it for top in listed for it in names_in(top + folder)} - {"__pycache__"}:
            path = f"{folder}/{name}"
            new = look_up(now + path) if is_there else None
            old = look_up(before + path) if was_there else None
            is_folder, was_folder = (bool(it and stat.S_ISDIR(it.st_mode)) for it in (new, old))
            if (new or old) and not (new and old and _are_same(now + path, before + path)):
                yield now + path
            if is_folder and was_folder and listed == [upper] and _is_merged(upper + path):
                waiting.append((path, listed, True, True))
            elif is_folder or was_folder:
                waiting.append(
                    (path, [now] * is_folder + [before] * was_folder, is_folder, was_folder)
                )


def stamp(path: str) -> object:
    """Return a value that changes when the file does, and that a copy of the file has too."""
    if not (found := look_up(path)) or stat.S_ISDIR(found.st_mode):
        return found and found.st_mode
    # Two writes may fall in one tick of the clock.
    is_small = stat.S_ISREG(found.st_mode) and found.st_size <= _SMALL
    content = zlib.crc32(Path(path).read_bytes()) if is_small else None
    return found.st_mode, found.st_size, found.st_mtime_ns, content


def _are_same(one: str, other: str) -> bool:
    with suppress(OSError):
        if stamp(one) == stamp(other):
            is_large = kind_of(one) == stat.S_IFREG and os.path.getsize(one) > _SMALL
            return not is_large or filecmp.cmp(one, other, shallow=False)
    return False


def _is_merged(folder: str) -> bool:
    return not any(name.endswith(_NOT_MERGED) for name in os.listxattr(folder))
