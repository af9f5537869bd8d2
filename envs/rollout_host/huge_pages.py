"""Moves the imported env into huge pages, which a fork and an exit then handle 512 pages at a time.

A write in a fork still copies only one small page. Linux before 6.1, and other systems, refuse.
"""

import ctypes
import mmap
import re
import time
from contextlib import suppress
from pathlib import Path

from .disks.namespaces import libc

_HUGE_PAGE = 2**21
_MADV_COLLAPSE = 25
_MAX_SECONDS = 1
_PRIVATE_MEMORY = re.compile(rb"(?m)^(\w+)-(\w+) rw-p 0+ 00:00 0 *(?:\[heap\])?$")


def collapse() -> None:
    """Collapse the private memory, except where much is unused and would then take room."""
    pages, deadline = _HUGE_PAGE // mmap.PAGESIZE, time.monotonic() + _MAX_SECONDS
    size, resident = ctypes.c_size_t(_HUGE_PAGE), ctypes.create_string_buffer(pages)
    with suppress(OSError):
        for first, last in _PRIVATE_MEMORY.findall(Path("/proc/self/maps").read_bytes()):
            end = int(last, 16) - _HUGE_PAGE + 1
            start = -(-int(first, 16) // _HUGE_PAGE) * _HUGE_PAGE
            for at in map(ctypes.c_void_p, range(start, end, _HUGE_PAGE)):
                if time.monotonic() > deadline:
                    return
                if not libc.mincore(at, size, resident) and resident.raw.count(0) < pages // 4:
                    libc.madvise(at, size, _MADV_COLLAPSE)
