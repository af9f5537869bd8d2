"""How much memory is left for more sessions. Only Linux says, so elsewhere there is no bound."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path

_LEAST_SESSION = 8 * 2**20
_LEAST_RESERVE = 128 * 2**20
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
)


def spare() -> float:
    """Bytes that the machine, or our container, can give and still keep a twentieth free."""
    try:
        machine = _figures(Path("/proc/meminfo"))
        total, free = machine["MemTotal"] * 1024, machine["MemAvailable"] * 1024
    except (OSError, KeyError):
        return math.inf
    for folder, most, used in _CGROUPS:
        with suppress(OSError, ValueError):  # no limit is written as `max`
            limit, usage = (int(Path(folder, name).read_bytes()) for name in (most, used))
            cache = _figures(Path(folder, "memory.stat")).get("inactive_file", 0)
            total, free = min(total, limit), min(free, limit - usage + cache)
    return free - max(total // 20, _LEAST_RESERVE)


def resident() -> int:
    """This process's memory that no file backs."""
    with suppress(OSError):
        _, pages, of_files, *_ = map(int, Path("/proc/self/statm").read_bytes().split())
        return (pages - of_files) * os.sysconf("SC_PAGE_SIZE")
    return 0


def cost(before: int) -> int:
    """Of this session, which held so much as it began. Pages that it copies do not show."""
    return _LEAST_SESSION + max(resident() - before, 0)


def _figures(file: Path) -> dict[str, int]:
    return {name: int(n) for name, n in re.findall(r"(\w+):? +(\d+)", file.read_text("ascii"))}
