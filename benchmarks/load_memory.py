"""10,000 simultaneous sessions from one `rollout load`, in a short test and a long one."""

import argparse
import json
import os
import subprocess
import sys
from typing import Any

from .table import at_most, show
from .trivial_server import trivial_server


def run(url: str, sessions: int, seconds: float) -> tuple[dict[str, Any], float]:
    """The level's figures, and the most memory that the process held, in MiB."""
    command = [sys.executable, "-m", "rollout", "load", url, "--action", '{"add": 1}', "--json"]
    command += [f"--sessions={sessions}", f"--ramp={sessions / 1000}", f"--duration={seconds}"]
    command += ["--steps=5", "--think=2", "--grace=30"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        (level,) = json.load(process.stdout)["levels"]
        peak = os.wait4(process.pid, 0)[2].ru_maxrss
    return level, peak / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    sessions, lengths = (1000, (12, 32)) if parser.parse_args().quick else (10_000, (15, 50))
    with trivial_server() as url:
        runs = [run(url, sessions, seconds) for seconds in lengths]
    rows = [
        [
            f"{seconds} s",
            f"{level['peak_sessions']:,}",
            f"{level['steps']:,}",
            f"{level['success_rate']:.2%}",
            f"{level['generator']['cpu']:.0%}",
            f"{memory:.0f} MiB",
        ]
        for seconds, (level, memory) in zip(lengths, runs, strict=True)
    ]
    header = ["duration", "sessions at once", "steps", "succeeded", "CPU", "peak memory"]
    show(f"{sessions:,} sessions from one process", header, rows)
    held = all(level["peak_sessions"] == sessions for level, _ in runs)
    growth = runs[1][1] / runs[0][1]
    print(f"\nAll {sessions:,} at once: {'met' if held else 'MISSED'}.")
    print(f"Memory of the long test over the short: {growth:.2f}x. {at_most(growth, 1.1)}.")


if __name__ == "__main__":
    main()
