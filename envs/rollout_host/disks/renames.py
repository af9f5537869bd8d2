"""Makes `os.rename` and `os.replace` fall back to copying where an overlay refuses with EXDEV.

The kernel refuses a move between two private folders or out of one, and without root any move of a
folder that was there before the episode. On the real disk, the env could have made those moves.
"""

import errno
import functools
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from typing import Any

from .copying import copy_entry
from .open_files import OpenFiles, path_of

_plain_rename = os.rename


def allow_renames(is_private: Callable[[str], bool], files: OpenFiles) -> None:
    """Patch `os.rename` and `os.replace`, for moves from or to a path that `is_private`."""

    def with_fallback(original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def rename(src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
            try:
                return original(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                old, new = _real_path(src, src_dir_fd), _real_path(dst, dst_dir_fd)
                if not (is_private(old) or is_private(new)):
                    raise
            _move_by_copying(old, new, files)

        os.supports_dir_fd.add(rename)
        return rename

    vars(os).update(rename=with_fallback(os.rename), replace=with_fallback(os.replace))


def _real_path(path: Any, dir_fd: int | None) -> str:
    folder, name = os.path.split(os.fsdecode(path).rstrip("/"))
    folder = folder if dir_fd is None else os.path.join(path_of(dir_fd), folder)
    return os.path.join(os.path.realpath(folder), name)


def _move_by_copying(old: str, new: str, files: OpenFiles) -> None:
    status = os.lstat(old)
    is_folder = stat.S_ISDIR(status.st_mode)
    with files.following_move(old, new):
        # The new name appears by a rename, so that it is refused whenever a rename would be.
        with tempfile.TemporaryDirectory(dir=os.path.dirname(new)) as staging:
            if is_folder:  # its attributes come last, since it may be read-only
                os.mkdir(f"{staging}/new")
            else:
                copy_entry(old, f"{staging}/new", status)
            _plain_rename(f"{staging}/new", new)
        if not is_folder:
            return os.unlink(old)
        for name in os.listdir(old):
            os.rename(f"{old}/{name}", f"{new}/{name}")
        shutil.copystat(old, new)
        os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
        os.rmdir(old)
