"""The process's limit on open files, which bounds its sockets."""

import sys
from contextlib import suppress

from .errors import UsageError

_SPARE = 64


def reserve_files(sockets: int) -> None:
    """Raise the soft limit far enough for this many sockets, or say how to."""
    if sys.platform == "win32":
        return
    import resource

    needed = sockets + _SPARE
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
