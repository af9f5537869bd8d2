"""Steps a second of `PoolVectorEnv` on `gym:ID`, beside Gymnasium's vector envs and EnvPool.

All have their default settings and take the same random actions, and autoresets count as steps.
First, our trajectories must equal `SyncVectorEnv`'s. EnvPool is optional. Its CartPole is written
in C++, and it cannot play an env that is written in Python.

    python -m venv envpool-env && envpool-env/bin/pip install envpool
    export ENVPOOL_PYTHON=envpool-env/bin/python
"""

import argparse
import os
import shutil
import subprocess
from contextlib import ExitStack, closing
from functools import partial
from statistics import median

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from rollout.trainers.gym import PoolVectorEnv

from .table import at_least, show
from .vector_envs_timing import ENVS, random_actions, steps_a_second

CARTPOLE, PIXELS = "CartPole-v1", "benchmarks.vector_envs_pixels:Pixels-v0"
CHECKED_STEPS = 600


def assert_same(ours: VectorEnv, theirs: VectorEnv) -> tuple[int, int]:
    """Play both alike, and return how many episodes terminated and how many were truncated."""
    assert ours.observation_space == theirs.observation_space
    assert ours.action_space == theirs.action_space
    np.testing.assert_array_equal(ours.reset(seed=7)[0], theirs.reset(seed=7)[0], strict=True)
    terminated = truncated = 0
    for step, action in enumerate(random_actions(theirs.single_action_space.n, CHECKED_STEPS)):
        got, right = ours.step(action), theirs.step(action)
        for part, name in enumerate(["observations", "rewards", "terminations", "truncations"]):
            np.testing.assert_array_equal(got[part], right[part], f"{name}, {step=}", strict=True)
        terminated, truncated = terminated + right[2].sum(), truncated + right[3].sum()
    assert terminated + truncated >= 5 * ENVS
    return terminated, truncated


def envpool(python: str) -> float:
    command = [python, "-W", "ignore", "-m", "benchmarks.vector_envs_timing"]
    return float(subprocess.check_output(command))


def compare(title: str, env_id: str, target: float, rounds: int, python: str | None) -> None:
    makers = [partial(gym.make, env_id)] * ENVS
    with ExitStack() as stack:
        # AsyncVectorEnv forks, so it starts before the pool has a thread.
        workers = stack.enter_context(closing(AsyncVectorEnv(makers)))
        loop = stack.enter_context(closing(SyncVectorEnv(makers)))
        ours = stack.enter_context(closing(PoolVectorEnv(f"gym:{env_id}", num_envs=ENVS)))
        terminated, truncated = assert_same(ours, loop)
        ways = {
            f"`{type(envs).__name__}`": partial(steps_a_second, envs, loop.single_action_space.n)
            for envs in (workers, loop, ours)
        }
        if python:
            ways["EnvPool, in C++"] = partial(envpool, python)
        runs = [{name: way() for name, way in ways.items()} for _ in range(rounds)]
    rows = []
    for name in ways:
        ratio = median(run[name] / run["`AsyncVectorEnv`"] for run in runs)
        verdict = at_least(ratio, target) if name == "`PoolVectorEnv`" else ""
        rows.append([name, f"{median(run[name] for run in runs):,.0f}", f"{ratio:.1f}x", verdict])
    header = ["vector env", "steps a second", "over `AsyncVectorEnv`", ""]
    show(f"{ENVS} envs of {title}", header, rows)
    print(
        f"\n{CHECKED_STEPS * ENVS:,} steps equalled `SyncVectorEnv`'s, with {terminated:,} "
        f"terminations and {truncated:,} truncations."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    if (python := os.environ.get("ENVPOOL_PYTHON")) and not shutil.which(python):
        parser.error("ENVPOOL_PYTHON names no Python; --help says how to install EnvPool")
    compare(CARTPOLE, CARTPOLE, 3, rounds, python)
    compare("84x84x3 frames", PIXELS, 1.5, rounds, None)


if __name__ == "__main__":
    main()
