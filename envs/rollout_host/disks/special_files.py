"""Finds the entries that do not work through an overlay: sockets, FIFOs and other users' files."""

import os
import re
import stat
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from .paths import file_type, is_under, read_file, try_lstat

_MAX_ENV_ENTRIES, _MAX_TEMPORARY_ENTRIES = 50_000, 5_000  # so that a host starts soon
_BOUND_SOCKET = re.compile(rb" \d+ (/.*)")
_MAX_UNCACHED_BYTES = 16_384  # of /proc/net/unix, which every episode can afford to read


class SpecialFiles:
    """The FIFOs and other users' entries in the folders that are to be private.

    Make it before entering a user namespace, in which other users cannot be told apart.
    """

    def __init__(self, env_folders: list[str], temporary: list[str]) -> None:
        self.fifos: set[str] = set()
        self.foreign = {*env_folders, *temporary}  # a folder above these may be another user's
        """Paths that this user may change, but that the kernel will not copy to an upper layer."""
        user = os.geteuid(), os.getegid()
        for top in {*env_folders, *temporary}:
            in_env = top in env_folders
            limit = _MAX_ENV_ENTRIES if in_env else _MAX_TEMPORARY_ENTRIES
            for path, status in _breadth_first(top, limit):
                if stat.S_ISFIFO(status.st_mode):
                    self.fifos.add(path)
                elif (status.st_uid, status.st_gid) == user:
                    continue
                elif stat.S_ISDIR(status.st_mode):
                    if os.access(path, os.X_OK):  # even a read-only folder may hold our files
                        self.foreign.add(path)
                elif (
                    in_env
                    and (stat.S_ISLNK(status.st_mode) or stat.S_ISREG(status.st_mode))
                    and os.access(path, os.R_OK | os.W_OK, follow_symlinks=False)
                ):
                    self.foreign.add(path)


def _breadth_first(top: str, limit: int) -> Iterator[tuple[str, os.stat_result]]:
    """Yield up to `limit` entries, the shallowest first, and skip virtual environments."""
    waiting = deque([top])
    while waiting and limit > 0:
        with suppress(OSError):
            names = os.listdir(folder := waiting.popleft())[:limit]
            limit -= len(names)
            for name in () if "pyvenv.cfg" in names and folder != top else names:
                if status := try_lstat(path := f"{folder}/{name}"):
                    yield path, status
                    if stat.S_ISDIR(status.st_mode):
                        waiting.append(path)


def unix_sockets(folders: list[str], real: Callable[[str], str], cache: str) -> list[str]:
    """Return the paths of the Unix sockets in `folders`. `real` finds a path under the overlays.

    The kernel's list grows with the number of sessions. If it is long, the result is kept in the
    file `cache` for a hundred times as long as it took to find. That file's mtime is its expiry.
    """
    with suppress(OSError):
        if time.time() < os.stat(cache).st_mtime:
            return os.fsdecode(read_file(cache)).split("\0")[1:]
    began, listed = time.thread_time(), b""
    with suppress(OSError):
        listed = read_file("/proc/net/unix")
    paths = set()
    for name in set(_BOUND_SOCKET.findall(listed)):
        with suppress(OSError):  # a link in the path has just gone
            paths.add(os.path.realpath(os.fsdecode(name)))
    found = [it for it in paths if is_under(it, *folders) and file_type(real(it)) == stat.S_IFSOCK]
    if len(listed) > _MAX_UNCACHED_BYTES:
        with suppress(OSError):
            draft = Path(f"{cache}.{os.getpid()}")
            draft.write_bytes(os.fsencode("\0".join(["", *found])))
            os.utime(draft, (0, time.time() + 100 * (time.thread_time() - began)))
            draft.rename(cache)
    return found
