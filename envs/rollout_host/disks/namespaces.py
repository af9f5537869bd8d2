"""Linux's calls for namespaces, mounts and capabilities, which the standard library lacks."""

import ctypes
import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
REMOUNT, BIND, UNBINDABLE = 0x20, 0x5000, 0x20000
_PRIVATE, _PRIVATE_RECURSIVE = 0x40000, 0x44000
_DETACH = 2
_CAPABILITY_HEADER = (ctypes.c_uint32 * 2)(0x20080522)  # the API's version, and this thread
_CapabilityWords = ctypes.c_uint32 * 6
_EFFECTIVE, _PERMITTED = slice(0, 6, 3), slice(1, 6, 3)  # where each set is in those words

libc = ctypes.CDLL(None, use_errno=True)


class NamespaceDenied(OSError):
    """The system gives this process no namespace, and nothing has changed."""


def enter() -> bool:
    """Move to a mount namespace of our own, and return whether that needed a user namespace."""
    user, group, held = os.geteuid(), os.getegid(), _capabilities()
    needs_user = bool(libc.unshare(_NEW_MOUNTS))
    if needs_user:
        if libc.unshare(_NEW_USERS | _NEW_MOUNTS):
            raise NamespaceDenied(os.strerror(ctypes.get_errno()))
        Path("/proc/self/setgroups").write_bytes(b"deny")
        Path("/proc/self/uid_map").write_bytes(b"%d %d 1" % (user, user))
        Path("/proc/self/gid_map").write_bytes(b"%d %d 1" % (group, group))
    mount("none", "/", flags=_PRIVATE_RECURSIVE)
    _set_effective(_capabilities(), held[_EFFECTIVE])
    return needs_user


def unshare_mounts() -> None:
    """Give this fork its own copy of its parent's mounts."""
    _call("unshare", _NEW_MOUNTS)


@contextmanager
def privileged() -> Iterator[None]:
    """Use the namespace's capabilities in the block. The env's code runs without them."""
    held = _capabilities()
    if held[_EFFECTIVE] == held[_PERMITTED]:
        yield
        return
    _set_effective(held, held[_PERMITTED])
    try:
        yield
    finally:
        _set_effective(held, held[_EFFECTIVE])


def mount(source: str, target: str, kind: str = "", options: str = "", flags: int = 0) -> None:
    """Call mount(2), and raise `OSError` if it fails."""
    names = map(os.fsencode, (source, target, kind))
    _call("mount", *names, ctypes.c_ulong(flags), options.encode())


def detach(target: str) -> None:
    """Remove a mount from this namespace at once, even if it is in use."""
    _call("umount2", os.fsencode(target), _DETACH)


def is_mount_point(path: str) -> bool:
    """Return whether anything is mounted on a path, even a bind mount, unlike `os.path.ismount`.

    This asks the kernel to make the mount private, which all of ours already are.
    """
    try:
        mount("none", path, flags=_PRIVATE)
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.ENOENT, errno.ENOTDIR):
            return False
        raise
    return True


def mount_points() -> set[str]:
    """Return the paths of all the mounts that this process sees."""
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    escaped = (line.split(b" ")[4] for line in lines)  # with octal escapes, such as \040
    return {os.fsdecode(each.decode("unicode_escape").encode("latin-1")) for each in escaped}


def _capabilities() -> list[int]:
    """Return the effective, permitted and inheritable sets: their low words, then their high."""
    words = _CapabilityWords()
    _call("capget", _CAPABILITY_HEADER, words)
    return list(words)


def _set_effective(sets: list[int], effective: list[int]) -> None:
    words = list(sets)
    words[_EFFECTIVE] = effective
    _call("capset", _CAPABILITY_HEADER, _CapabilityWords(*words))


def _call(name: str, *arguments: object) -> None:
    if getattr(libc, name)(*arguments):
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
