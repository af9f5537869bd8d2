"""Lets Python rename what it could on one disk, where the overlay answers with EXDEV.

That is a move between two private folders or out of one, and without root any move of a folder
that was there before the episode.
"""

import errno
import functools
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from typing import Any

from .copying import copy_file
from .open_files import OpenFiles, path_of

_rename = os.rename


def allow_renames(is_private: Callable[[str], bool], files: OpenFiles) -> None:
    def coping(original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def rename(src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
            try:
                return original(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                old, new = _real(src, src_dir_fd), _real(dst, dst_dir_fd)
                if not (is_private(old) or is_private(new)):
                    raise
            _move(old, new, files)

        os.supports_dir_fd.add(rename)
        return rename

    vars(os).update(rename=coping(os.rename), replace=coping(os.replace))


def _real(path: Any, folder: int | None) -> str:
    above, name = os.path.split(os.fsdecode(path).rstrip("/"))
    above = above if folder is None else os.path.join(path_of(folder), above)
    return os.path.join(os.path.realpath(above), name)


def _move(old: str, new: str, files: OpenFiles) -> None:
    found = os.lstat(old)
    is_folder = stat.S_ISDIR(found.st_mode)
    with files.following(old, new):
        # The new name appears by a rename, so that it is refused whenever a rename would be.
        with tempfile.TemporaryDirectory(dir=os.path.dirname(new)) as beside:
            if is_folder:
                os.mkdir(f"{beside}/new")
            else:
                copy_file(old, f"{beside}/new", found)
            _rename(f"{beside}/new", new)
        if not is_folder:
            return os.unlink(old)
        for name in os.listdir(old):
            os.rename(f"{old}/{name}", f"{new}/{name}")
        shutil.copystat(old, new)
        os.utime(new, ns=(found.st_atime_ns, found.st_mtime_ns))
        os.rmdir(old)
