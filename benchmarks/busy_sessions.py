"""How much of the time 32 sessions are at work when step times are log-normal."""

import asyncio
import math
import random
import sys
from time import perf_counter

import rollout
from tests.support.doc_pages import served

from .table import show

SESSIONS, STEPS, MEDIAN, SIGMA, TARGET = 32, 8, 0.05, 1.2, 0.9


class StepTimes:
    def __init__(self) -> None:
        self.total = 0.0
        self._draw = random.Random(0)

    def action(self) -> dict[str, float]:
        seconds = self._draw.lognormvariate(math.log(MEDIAN), SIGMA)
        self.total += seconds
        return {"wait_seconds": seconds}


async def collected(pool: rollout.Pool, times: StepTimes, episodes: int) -> None:
    async def policy(episode: rollout.Episode) -> dict[str, float]:
        return times.action()

    tasks = [{"steps": STEPS}] * (episodes // 8)
    async with rollout.collect(pool, policy, tasks, group_size=8) as groups:
        async for group in groups:
            assert group.complete


async def lockstep(pool: rollout.Pool, times: StepTimes, episodes: int) -> None:
    async with pool.sessions(SESSIONS) as envs:
        for _ in range(episodes // SESSIONS):
            await pool.gather_resets(envs)
            for _ in range(STEPS):
                await pool.gather_steps(envs, [times.action() for _ in envs])


async def busy_share(url: str, way, episodes: int) -> float:
    """From the first handshake to the last straggler."""
    times = StepTimes()
    async with rollout.Pool(url, size=SESSIONS) as pool:
        started = perf_counter()
        await way(pool, times, episodes)
        return times.total / (SESSIONS * (perf_counter() - started))


def main() -> None:
    # Lockstep idles in every round alike, so a short run of it says as much as a long one.
    many, few = (256, 32) if "--quick" in sys.argv else (2560, 128)
    with served("wait") as url:
        ours = asyncio.run(busy_share(url, collected, many))
        theirs = asyncio.run(busy_share(url, lockstep, few))
    verdict = f"{TARGET:.0%} or more: {'met' if ours >= TARGET else 'MISSED'}"
    show(
        f"{SESSIONS} sessions, steps of median {MEDIAN * 1000:.0f} ms and sigma {SIGMA}",
        ["how", "episodes", "sessions busy", "target"],
        [["`collect`", many, f"{ours:.1%}", verdict], ["lockstep", few, f"{theirs:.1%}", ""]],
    )


if __name__ == "__main__":
    main()
