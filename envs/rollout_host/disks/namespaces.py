"""Linux's calls for namespaces, mounts and capabilities, which the standard library lacks."""

import ctypes
import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
REMOUNT, BIND, UNBINDABLE = 0x20, 0x5000, 0x20000
_PRIVATE, _ALL_PRIVATE = 0x40000, 0x44000
_DETACH = 2
_CAPABILITIES = (ctypes.c_uint32 * 2)(0x20080522)  # the calls' version, and 0 for this thread
_Words = ctypes.c_uint32 * 6

libc = ctypes.CDLL(None, use_errno=True)


class Denied(OSError):
    """The system gives this process no namespace, and nothing has changed."""


def enter() -> bool:
    """Leave the machine's mounts. Return whether that took a user namespace too."""
    user, group, held = os.geteuid(), os.getegid(), _capabilities()
    needs_user = bool(libc.unshare(_NEW_MOUNTS))
    if needs_user:
        if libc.unshare(_NEW_USERS | _NEW_MOUNTS):
            raise Denied(os.strerror(ctypes.get_errno()))
        Path("/proc/self/setgroups").write_bytes(b"deny")
        Path("/proc/self/uid_map").write_bytes(b"%d %d 1" % (user, user))
        Path("/proc/self/gid_map").write_bytes(b"%d %d 1" % (group, group))
    mount("none", "/", flags=_ALL_PRIVATE)
    _set_effective(_capabilities(), held[0], held[3])
    return needs_user


def unshare_mounts() -> None:
    _call("unshare", _NEW_MOUNTS)


@contextmanager
def privileged() -> Iterator[None]:
    """Use the namespace's capabilities. The env's code runs without them, as its user would."""
    held = _capabilities()
    _set_effective(held, held[1], held[4])
    try:
        yield
    finally:
        _set_effective(held, held[0], held[3])


def mount(source: str, target: str, kind: str = "", options: str = "", flags: int = 0) -> None:
    names = map(os.fsencode, (source, target, kind))
    _call("mount", *names, ctypes.c_ulong(flags), options.encode())


def detach(target: str) -> None:
    _call("umount2", os.fsencode(target), _DETACH)


def is_mount_point(path: str) -> bool:
    """Ask the kernel, since `os.path.ismount` misses a bind mount. Ours are private already."""
    try:
        mount("none", path, flags=_PRIVATE)
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.ENOENT, errno.ENOTDIR):
            return False
        raise
    return True


def mount_points() -> set[str]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    return {
        os.fsdecode(re.sub(rb"\\(\d{3})", lambda it: bytes([int(it[1], 8)]), line.split(b" ")[4]))
        for line in lines
    }


def _capabilities() -> list[int]:
    """Return the effective, permitted and inheritable sets: their low words, then their high."""
    words = _Words()
    _call("capget", _CAPABILITIES, words)
    return list(words)


def _set_effective(sets: list[int], low: int, high: int) -> None:
    words = _Words(*sets)
    words[0], words[3] = low, high
    _call("capset", _CAPABILITIES, words)


def _call(name: str, *arguments: object) -> None:
    if getattr(libc, name)(*arguments):
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
