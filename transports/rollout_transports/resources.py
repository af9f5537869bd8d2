"""Finds the cores and memory that this process may use, which in a container may be limited.

A limit may be set on the process's own cgroup or on any above it, and the lowest one holds.
"""

import math
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

_PROC = Path("/proc")
# The files of cgroup v2, and then those of v1.
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
_MEMORY_FILES = (
    ("memory.max", "memory.current"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
)


def cores() -> int:
    """Count the cores, rounding a quota up to a whole one."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [math.ceil(quota / period) for _, quota, period in _limits(_QUOTA_FILES)]
    return min([allowed or 1, *quotas])


def memory() -> tuple[float, float]:
    """Return the bytes in all, and those that are free. Only Linux says; elsewhere both are inf."""
    machine = _read_numbers(_PROC / "meminfo")
    total, free = (machine.get(name, math.inf) * 1024 for name in ("MemTotal", "MemAvailable"))
    for folder, limit, used in _limits(_MEMORY_FILES):
        figures = _read_numbers(folder / "memory.stat")
        reclaimable = figures.get("total_inactive_file", figures.get("inactive_file", 0))
        total, free = min(total, limit), min(free, limit - used + reclaimable)
    return total, free


def _limits(kinds: tuple[tuple[str, ...], ...]) -> list[tuple[Path, int, int]]:
    """Return each cgroup that sets this limit, with the two numbers in its files."""
    found = []
    for folder, names in _cgroups_with(kinds, _PROC):
        with suppress(OSError, ValueError):  # no limit is written as `max`, or in v1 as -1
            limit, other = b" ".join((folder / name).read_bytes() for name in names).split()
            if int(limit) > 0:
                found.append((folder, int(limit), int(other)))
    return found


@cache
def _cgroups_with(
    kinds: tuple[tuple[str, ...], ...], proc: Path
) -> list[tuple[Path, tuple[str, ...]]]:
    folders = _cgroups(proc)
    return [(each, names) for each in folders for names in kinds if os.path.exists(each / names[0])]


def _cgroups(proc: Path) -> list[Path]:
    """Return the mounted folders of this process's cgroups and of their ancestors."""
    ours = re.findall(r"^\d+:([^:]*):(.*)", _read_text(proc / "self/cgroup"), re.MULTILINE)
    mounts = re.findall(
        r"(/\S*) (/\S*) .* - (cgroup2?) \S+ (\S+)", _read_text(proc / "self/mountinfo")
    )
    folders = []
    for root, mount, version, options in mounts:
        for controllers, path in ours:
            is_v1_of_this_mount = controllers.split(",")[0] in options.split(",")
            is_mounted_here = is_v1_of_this_mount if controllers else version == "cgroup2"
            if is_mounted_here and Path(path).is_relative_to(root):
                below = Path(path).relative_to(root)
                folders += [mount / each for each in (below, *below.parents)]
    return folders


def _read_numbers(file: Path) -> dict[str, int]:
    return {name: int(n) for name, n in re.findall(r"(\w+):? +(\d+)", _read_text(file))}


def _read_text(file: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(file.read_bytes())
    return ""
