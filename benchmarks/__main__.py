"""Measure every figure of README.md here: `python -m benchmarks`, or name some, as in `soak`."""

import subprocess
import sys

NAMES = (
    "step_cost",
    "real_server",
    "host_steps",
    "host",
    "vector_envs",
    "evaluation",
    "worlds",
    "gateway",
    "scale",
    "soak",
    "busy_sessions",
    "agent_cost",
    "proxy",
    "replicas",
    "long_episodes",
    "optimizer_step",
    "trees",
    "self_play",
    "run_memory",
    "report_scale",
    "viewer",
    "load_locust",
    "load_memory",
    "footprint",
    "fuzz_input",
    "fuzz_runs",
)

failed = [
    name
    for name in sys.argv[1:] or NAMES
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode
]
sys.exit(f"these did not finish: {', '.join(failed)}" if failed else 0)
