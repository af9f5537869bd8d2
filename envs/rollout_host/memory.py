"""Measures the memory that is left for more sessions. Outside Linux it counts as unlimited."""

import math
import mmap
from contextlib import suppress

from rollout_transports import resources

from .disks.paths import read_file

_MIN_SESSION_BYTES = 8 * 2**20
_MIN_RESERVE_BYTES = 128 * 2**20


def total() -> float:
    """Return the bytes that the machine has, or that our container is limited to."""
    return resources.memory()[0]


def spare() -> float:
    """Return the bytes that can still be used while a twentieth of the total stays free."""
    most, free = resources.memory()
    return free - max(most // 20, _MIN_RESERVE_BYTES) if most < math.inf else math.inf


def resident() -> int:
    """Return the bytes of this process's memory that no file backs."""
    with suppress(OSError):
        _, pages, of_files, *_ = read_file("/proc/self/statm").split()
        return (int(pages) - int(of_files)) * mmap.PAGESIZE
    return 0


def cost(before: int) -> int:
    """Estimate this session's memory, given what `resident` returned before it was built.

    Pages that a fork copies on write do not show there, so a fixed amount is added for them.
    """
    return _MIN_SESSION_BYTES + max(resident() - before, 0)
