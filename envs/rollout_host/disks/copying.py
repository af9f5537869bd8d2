"""Exact copies of folders, and the paths in them."""

import errno
import os
import stat
from collections.abc import Iterable
from contextlib import suppress


def is_under(path: str, *folders: str) -> bool:
    """Say whether a real path is one of these, or is inside one."""
    return f"{path}/".startswith(tuple([f"{each.rstrip('/')}/" for each in folders]))


def innermost(path: str, folders: Iterable[str]) -> str:
    """Return the deepest of these folders that a real path is under, or else an empty string."""
    return max((each for each in folders if is_under(path, each)), key=len, default="")


def names_in(folder: str) -> list[str]:
    """List a folder that may have just gone."""
    with suppress(OSError):
        return os.listdir(folder)
    return []


def look_up(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def kind_of(path: str) -> int | None:
    found = look_up(path)
    return found and stat.S_IFMT(found.st_mode)


def copy_tree(source: str, target: str, *, link: bool = False) -> None:
    """Copy with attributes, hard links and holes. With `link`, only the folders are new."""
    copied: dict[int, str] = {}
    waiting, folders = [(source, target)], []
    while waiting:
        old, new = waiting.pop()
        found = os.lstat(old)
        if stat.S_ISDIR(found.st_mode):
            os.mkdir(new)
            folders.append((old, new, found))
            waiting += [(f"{old}/{name}", f"{new}/{name}") for name in os.listdir(old)]
        elif link or found.st_ino in copied:
            os.link(copied.get(found.st_ino, old), new, follow_symlinks=False)
        else:
            copy_file(old, new, found)
            if found.st_nlink > 1:
                copied[found.st_ino] = new
    for old, new, found in reversed(folders):
        copy_attributes(old, new, found)


def copy_file(source: str, target: str, found: os.stat_result) -> None:
    """Copy anything but a folder."""
    if stat.S_ISREG(found.st_mode):
        with open(source, "rb", buffering=0) as old, open(target, "xb", buffering=0) as new:
            copy_data(old.fileno(), new.fileno())
            return copy_attributes(old.fileno(), new.fileno(), found)
    if stat.S_ISLNK(found.st_mode):
        os.symlink(os.readlink(source), target)
    else:
        os.mknod(target, found.st_mode, found.st_rdev)
    copy_attributes(source, target, found)


def copy_data(source: int, target: int) -> None:
    """Copy a file's content and keep its holes. This moves both descriptors' offsets."""
    os.ftruncate(target, size := os.fstat(source).st_size)
    start = 0
    while start < size:
        try:
            start = os.lseek(source, start, os.SEEK_DATA)
            end = min(os.lseek(source, start, os.SEEK_HOLE), start + 2**20)
        except OSError as error:
            if error.errno == errno.ENXIO:  # the rest is a hole, or its owner has just cut it off
                return
            raise
        start += os.pwrite(target, os.pread(source, end - start, start), start)


def copy_attributes(source: str | int, target: str | int, found: os.stat_result) -> None:
    follows = not stat.S_ISLNK(found.st_mode)
    with suppress(OSError):  # only root can give a file away
        os.chown(target, found.st_uid, found.st_gid, follow_symlinks=follows)
    os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns), follow_symlinks=follows)
    if follows:
        for name in _attribute_names(source):
            try:
                os.setxattr(target, name, os.getxattr(source, name))
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.ENOMEM):  # it may mark a replaced folder
                    raise
        os.chmod(target, stat.S_IMODE(found.st_mode))


def _attribute_names(source: str | int) -> list[str]:
    with suppress(OSError):  # its file system has none
        return os.listxattr(source)
    return []


def copy_as_ours(source: str, target: str) -> None:
    """Copy one entry, so that this user may do with the copy what they may with the source."""
    # This comes first, since a source that has just gone would seem to allow nothing.
    allowed = sum(it for it in (os.R_OK, os.W_OK, os.X_OK) if os.access(source, it))
    found = os.lstat(source)
    if stat.S_ISDIR(found.st_mode):
        os.mkdir(target)
        copy_attributes(source, target, found)
    else:
        copy_file(source, target, found)
    if os.lstat(target).st_uid != found.st_uid and not stat.S_ISLNK(found.st_mode):
        os.chmod(target, found.st_mode & ~stat.S_IRWXU | allowed << 6)
