"""Steps per CPU-second of `rollout load`, beside Locust playing the same episodes.

Locust patches the standard library, so give it an environment of its own:

    python -m venv locust-env && locust-env/bin/pip install locust websocket-client
    python -m benchmarks.load_locust --locust locust-env/bin/locust
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median

from .table import at_least, show
from .trivial_server import trivial_server

SESSIONS = 256


def rollout(url: str, steps: int, reuse: bool, seconds: int) -> float:
    command = [sys.executable, "-m", "rollout", "load", url, "--action", '{"add": 1}', "--json"]
    command += [f"--sessions={SESSIONS}", f"--steps={steps}", f"--duration={seconds}"]
    command += ["--reuse-sockets"] if reuse else []
    done = subprocess.run(command, capture_output=True, check=True)
    (level,) = json.loads(done.stdout)["levels"]
    assert level["success_rate"] == 1, level["failures"]
    return level["steps"] / level["generator"]["cpu_seconds"]


def locust(program: str, url: str, steps: int, reuse: bool, seconds: int) -> float:
    command = [program, "-f", str(Path(__file__).with_name("load_locustfile.py")), "--headless"]
    command += [f"--host={url.replace('http', 'ws', 1)}/ws", f"--run-time={seconds}s"]
    command += [f"--users={SESSIONS}", f"--spawn-rate={SESSIONS}", "--stop-timeout=60"]
    environment = {**os.environ, "STEPS": str(steps), "REUSE": "1" if reuse else ""}
    done = subprocess.run(
        [*command, "--only-summary"], env=environment, capture_output=True, check=True
    )
    figures = json.loads(done.stdout.splitlines()[0])
    return figures["steps"] / figures["cpu_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--locust", default="locust", help="the path of its program")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    if not (program := shutil.which(options.locust)):
        parser.error(f"{options.locust} was not found; --help says how to install it")
    runs, seconds = (1, 2) if options.quick else (3, 4)
    rows = []
    with trivial_server() as url:
        for steps, reuse in [(1, False), (10, False), (100, False), (1, True)]:
            pairs = [
                (rollout(url, steps, reuse, seconds), locust(program, url, steps, reuse, seconds))
                for _ in range(runs)
            ]
            ours, theirs = map(median, zip(*pairs, strict=True))
            ratio = ours / theirs
            figures = [f"{ours:,.0f}", f"{theirs:,.0f}", f"{ratio:.1f}x", at_least(ratio, 3)]
            rows.append([steps, "reused" if reuse else "one an episode", *figures])
    header = ["steps an episode", "sockets", "rollout load", "Locust", "ratio", "target"]
    show(f"Steps per CPU-second, {SESSIONS} sessions", header, rows)


if __name__ == "__main__":
    main()
