"""Finds what an overlay cannot pass through by itself: sockets, FIFOs and others' files."""

import os
import re
import stat
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from .copying import is_under, kind_of, look_up

_MOST_IN_FOLDER, _MOST_IN_TEMPORARY = 50_000, 5_000  # entries, so that a host starts soon
_BOUND_SOCKET = re.compile(rb" \d+ (/.*)")
_SHORT_LIST = 16_384  # bytes of /proc/net/unix that every episode can afford to read


class Survey:
    """Make it before entering a user namespace, where other owners cannot be told apart."""

    def __init__(self, folders: list[str], temporary: list[str]) -> None:
        self.fifos: set[str] = set()
        self.foreign = {*folders, *temporary}  # for the sake of the folders above them
        """What this user may change, but the kernel will not copy up in a user namespace."""
        ours = os.geteuid(), os.getegid()
        for top in {*folders, *temporary}:
            is_envs = top in folders
            for path, it in _entries(top, _MOST_IN_FOLDER if is_envs else _MOST_IN_TEMPORARY):
                if stat.S_ISFIFO(it.st_mode):
                    self.fifos.add(path)
                elif (it.st_uid, it.st_gid) == ours:
                    continue
                elif stat.S_ISDIR(it.st_mode):
                    if os.access(path, os.X_OK):  # even a closed one may hold our files
                        self.foreign.add(path)
                elif (
                    is_envs
                    and (stat.S_ISLNK(it.st_mode) or stat.S_ISREG(it.st_mode))
                    and os.access(path, os.R_OK | os.W_OK, follow_symlinks=False)
                ):
                    self.foreign.add(path)


def _entries(top: str, most: int) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the entries that are nearest to the top, apart from those of virtual environments."""
    waiting = deque([top])
    while waiting and most > 0:
        with suppress(OSError):
            names = os.listdir(folder := waiting.popleft())[:most]
            most -= len(names)
            for name in () if "pyvenv.cfg" in names and folder != top else names:
                if found := look_up(path := f"{folder}/{name}"):
                    yield path, found
                    if stat.S_ISDIR(found.st_mode):
                        waiting.append(path)


def sockets(roots: list[str], real: Callable[[str], str], notes: Path) -> list[str]:
    """Return the paths of the real Unix sockets in these folders.

    The kernel's list grows with the number of sessions. So a long one is noted for the episodes
    that follow, for a hundred times as long as it took to read.
    """
    with suppress(OSError):
        if time.time() < notes.stat().st_mtime:
            return os.fsdecode(notes.read_bytes()).split("\0")[1:]
    began, listed = time.thread_time(), b""
    with suppress(OSError):
        listed = Path("/proc/net/unix").read_bytes()
    paths = set()
    for name in set(_BOUND_SOCKET.findall(listed)):
        with suppress(OSError):  # a link in it has just gone
            paths.add(os.path.realpath(os.fsdecode(name)))
    found = [it for it in paths if is_under(it, *roots) and kind_of(real(it)) == stat.S_IFSOCK]
    if len(listed) > _SHORT_LIST:
        with suppress(OSError):
            draft = notes.with_suffix(f".{os.getpid()}")
            draft.write_bytes(os.fsencode("\0".join(["", *found])))
            os.utime(draft, (0, time.time() + 100 * (time.thread_time() - began)))
            draft.rename(notes)
    return found
