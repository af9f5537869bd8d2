"""`rollout run`, its resume and its report at 10,000 and 100,000 episodes, each in a new process.

python -m benchmarks.run_memory [--quick]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.table import at_most, show

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Cost(NamedTuple):
    cpu_seconds: float
    peak_megabytes: float


def cost_of(*arguments: object) -> Cost:
    command = [sys.executable, "-m", "rollout", *map(str, arguments)]
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(command, stdout=log, stderr=log) as process:
            _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        assert status == 0, log.read().decode()
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * _RSS_UNIT / 1e6)


def measure(episodes: int) -> tuple[dict[str, Cost], float]:
    """The cost of each job, and the page's megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        run = ["run", "--episodes", episodes, "--max-steps", 2, "--out", folder]
        page = Path(folder, "page.html")
        costs = {
            "run": cost_of(*run),
            "resume": cost_of(*run),
            "report": cost_of("report", folder, "--html", page),
        }
        with Path(folder, "episodes.jsonl").open("rb") as lines:
            assert sum(1 for _ in lines) == episodes
        return costs, page.stat().st_size / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the episodes")
    few = 1000 if parser.parse_args().quick else 10_000
    (idle, _), (small, _), (large, page) = (measure(count) for count in (2, few, few * 10))
    rows = []
    for job in idle:
        before, after = small[job], large[job]
        memory = after.peak_megabytes / before.peak_megabytes
        growth = after.cpu_seconds / before.cpu_seconds
        each = (after.cpu_seconds - idle[job].cpu_seconds) / (few * 10) * 1e6
        rows.append(
            [
                job,
                f"{before.peak_megabytes:.0f}, {after.peak_megabytes:.0f}",
                f"{memory:.2f}x" + f"; {at_most(memory, 1.5)}" * (job != "report"),
                f"{before.cpu_seconds:.1f}, {after.cpu_seconds:.1f}",
                f"{growth:.1f}x; {at_most(growth, 12)}",
                f"{each:.0f}",
            ]
        )
    show(
        f"{few:,} and {few * 10:,} episodes of builtin:guess, two steps at most",
        ["job", "peak MB", "growth", "CPU s", "growth", "µs an episode, past start-up"],
        rows,
    )
    print(f"\nThe page for {few * 10:,} episodes is {page:.1f} MB; {at_most(page, 20, ' MB')}.")


if __name__ == "__main__":
    main()
