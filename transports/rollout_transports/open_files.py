"""Raises the process's limit on open files, which bounds how many sockets it can have."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .errors import UsageError

_SPARE_FILES = 64

_reserved = 0


@contextmanager
def reserving(sockets: int) -> Iterator[None]:
    """Call `reserve_files` for `sockets` more than this process's other open blocks need."""
    global _reserved
    reserve_files(_reserved + sockets)
    _reserved += sockets
    try:
        yield
    finally:
        _reserved -= sockets


def reserve_files_up_to(sockets: int) -> None:
    """Raise the soft limit for this many sockets, or for nearly as many as the system allows."""
    while sockets:
        with suppress(UsageError):
            return reserve_files(sockets)
        sockets = sockets * 9 // 10


def reserve_files(sockets: int) -> None:
    """Raise the soft limit far enough for this many sockets, or raise `UsageError`."""
    if sys.platform == "win32":
        return
    import resource

    needed = sockets + _SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
        return
    raise UsageError(
        f"{sockets:,} sockets need an open-file limit of {needed:,}, and the most allowed here is "
        f"{hard:,}; raise it (ulimit -Hn, or docker --ulimit nofile) or use fewer sessions"
    )
