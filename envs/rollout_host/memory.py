"""How much memory is left for more sessions. Only Linux says, so elsewhere there is no bound."""

import math
import os
from contextlib import suppress
from pathlib import Path

from rollout_transports import resources

_LEAST_SESSION = 8 * 2**20
_LEAST_RESERVE = 128 * 2**20


def total() -> float:
    """The bytes that the machine has, or that our container is limited to."""
    return resources.memory()[0]


def spare() -> float:
    """Bytes that the machine, or our container, can give and still keep a twentieth free."""
    most, free = resources.memory()
    return free - max(most // 20, _LEAST_RESERVE) if most < math.inf else math.inf


def resident() -> int:
    """This process's memory that no file backs."""
    with suppress(OSError):
        _, pages, of_files, *_ = map(int, Path("/proc/self/statm").read_bytes().split())
        return (pages - of_files) * os.sysconf("SC_PAGE_SIZE")
    return 0


def cost(before: int) -> int:
    """Of this session, which held so much as it began. Pages that it copies do not show."""
    return _LEAST_SESSION + max(resident() - before, 0)
