"""Copies files and folders: exactly for an overlay's layers, and portably for a disk of copies."""

import errno
import os
import shutil
import stat
from contextlib import suppress

from .paths import MODE, Listing


def copy_listed(source: str, target: str, listing: Listing) -> None:
    """Copy the listed folders, files and links as this user's, with no hard links between them."""
    folders = []
    for name, stamp in listing.items():
        if stat.S_ISDIR(stamp[MODE]):
            os.makedirs(f"{target}/{name}", exist_ok=True)
            folders.append(name)
        elif stat.S_ISREG(stamp[MODE]) or stat.S_ISLNK(stamp[MODE]):
            with suppress(FileNotFoundError):  # the file was removed after it was listed
                shutil.copy2(f"{source}/{name}", f"{target}/{name}", follow_symlinks=False)
    for name in folders:  # last, since a folder may be read-only
        os.chmod(f"{target}/{name}", stat.S_IMODE(listing[name][MODE]))


def copy_tree(source: str, target: str, *, link: bool = False) -> None:
    """Copy a folder on Linux, with its owners, attributes, special files, hard links and holes.

    With `link`, only the folders are new, and everything else is a hard link to its original.
    """
    copied: dict[int, str] = {}
    waiting, folders = [(source, target)], []
    while waiting:
        old, new = waiting.pop()
        status = os.lstat(old)
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(new)
            folders.append((old, new, status))
            waiting += [(f"{old}/{name}", f"{new}/{name}") for name in os.listdir(old)]
        elif link or status.st_ino in copied:
            os.link(copied.get(status.st_ino, old), new, follow_symlinks=False)
        else:
            copy_entry(old, new, status)
            if status.st_nlink > 1:
                copied[status.st_ino] = new
    for old, new, status in reversed(folders):
        copy_attributes(old, new, status)


def copy_entry(source: str, target: str, status: os.stat_result) -> None:
    """Copy one entry of any type, with its attributes. The copy of a folder is empty."""
    if stat.S_ISREG(status.st_mode):
        with open(source, "rb", buffering=0) as old, open(target, "xb", buffering=0) as new:
            copy_data(old.fileno(), new.fileno())
            return copy_attributes(old.fileno(), new.fileno(), status)
    if stat.S_ISDIR(status.st_mode):
        os.mkdir(target)
    elif stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(source), target)
    else:
        os.mknod(target, status.st_mode, status.st_rdev)
    copy_attributes(source, target, status)


def copy_with_same_access(source: str, target: str) -> None:
    """Copy one entry, and give this user the rights over the copy that they have over `source`."""
    # This comes first, since a source that has just gone would seem to allow nothing.
    allowed = sum(right for right in (os.R_OK, os.W_OK, os.X_OK) if os.access(source, right))
    status = os.lstat(source)
    copy_entry(source, target, status)
    if os.lstat(target).st_uid != status.st_uid and not stat.S_ISLNK(status.st_mode):
        os.chmod(target, status.st_mode & ~stat.S_IRWXU | allowed << 6)


def copy_data(source: int, target: int) -> None:
    """Copy a file's content and keep its holes. This moves the offset of `source`."""
    os.ftruncate(target, size := os.fstat(source).st_size)
    start = 0
    while start < size:
        try:
            start = os.lseek(source, start, os.SEEK_DATA)
            end = min(os.lseek(source, start, os.SEEK_HOLE), start + 2**20)
        except OSError as error:
            if error.errno == errno.ENXIO:  # the rest is a hole, or the file was just truncated
                return
            raise
        start += os.pwrite(target, os.pread(source, end - start, start), start)


def copy_attributes(source: str | int, target: str | int, status: os.stat_result) -> None:
    """Copy the owner, times, extended attributes and mode. `status` is that of `source`."""
    is_link = stat.S_ISLNK(status.st_mode)
    with suppress(OSError):  # only root can change a file's owner
        os.chown(target, status.st_uid, status.st_gid, follow_symlinks=not is_link)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=not is_link)
    if is_link:
        return
    names = []
    with suppress(OSError):  # the file system has no extended attributes
        names = os.listxattr(source)
    for name in names:
        try:
            os.setxattr(target, name, os.getxattr(source, name))
        except OSError as error:
            # An overlay marks a replaced folder with an attribute, which must not be lost.
            if error.errno in (errno.ENOSPC, errno.ENOMEM):
                raise
    os.chmod(target, stat.S_IMODE(status.st_mode))
