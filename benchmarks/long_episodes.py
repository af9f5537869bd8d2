"""A trainer on tasks of which one in eight is ten times as long, against a real openenv server.

The trainer is a sleep, so the cases run at once. Each figure is of a whole run, warm-up included.
"""

import asyncio
import random
import sys
import warnings
from statistics import fmean
from time import monotonic

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

import rollout
from tests.support.processes import Server

from .table import show

STEP_SECONDS, SHORT, LONG = 0.25, 2, 20
GROUPS, SESSIONS, SECONDS = 4, 128, 120
# The update as a share of a short episode, the feeder's options, and whether the target applies.
CASES = (
    (1, {}, True),
    (1 / 2, {}, True),
    (1 / 10, {}, True),
    (1, {"max_staleness": 2, "stale_turns": "mask"}, False),
    (1, {"max_staleness": 1}, False),
)


class Walk(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, **kwargs):
        raise NotImplementedError("the server prefers reset_async")

    def step(self, action, **kwargs):
        raise NotImplementedError("the server prefers step_async")

    async def reset_async(self, seed=None, episode_id=None, steps=SHORT, seconds=0, **kwargs):
        self.left, self.seconds = steps, seconds
        return Observation()

    async def step_async(self, action, timeout_s=None, **kwargs):
        await asyncio.sleep(self.seconds)
        self.left -= 1
        return Observation(reward=1.0, done=not self.left)


def app():
    sessions = 2 * len(CASES) * SESSIONS
    return create_fastapi_app(Walk, Action, Observation, max_concurrent_envs=sessions)


async def policy(episode):
    return rollout.Decision({}, prompt_ids=[0] * (2 * len(episode.steps) + 1), completion_ids=[0])


def tasks():
    draw = random.Random(0)
    while True:
        for steps in draw.sample([LONG] * 8 + [SHORT] * 56, 64):
            yield {"steps": steps, "seconds": STEP_SECONDS * draw.uniform(0.7, 1.3)}


async def train(url, update, seconds, options):
    """Return the trainer's metrics, and the ages of the short groups that it took."""
    ages, end = [], monotonic() + seconds
    async with (
        rollout.Pool(url, size=SESSIONS) as pool,
        rollout.Feeder(pool, policy, tasks(), **options) as feeder,
    ):
        while monotonic() < end:
            ages += [
                feeder.version - group.episodes[0].steps[0].decision.policy_version
                for group in await feeder.take(GROUPS)
                if group.task["steps"] == SHORT
            ]
            await asyncio.sleep(update)
            async with feeder.updating():
                pass
        return feeder.metrics(), ages


async def row(url, is_quick, share, options, has_target):
    update = share * SHORT * STEP_SECONDS
    figures, ages = await train(url, update, 5 if is_quick else SECONDS, options)
    waited, long = figures["trainer/waiting"], 1 - len(ages) / figures["groups/taken"]
    is_met = waited < 0.1 and abs(long - 1 / 8) <= 0.02
    return [
        f"{share:g}",
        ", ".join(f"`{name}={value!r}`" for name, value in options.items()) or "defaults",
        f"{figures['groups/taken'] / GROUPS:.0f}",
        f"{waited:.1%}",
        f"{long:.1%}",
        f"{fmean(ages):.1f}",
        f"{figures['tokens/masked'] / figures['tokens/count']:.1%}",
        ("met" if is_met else "MISSED") if has_target and not is_quick else "",
    ]


async def measure(url, is_quick):
    return await asyncio.gather(*(row(url, is_quick, *case) for case in CASES))


def main():
    warnings.filterwarnings("ignore", "identical_tasks")
    with Server("benchmarks.long_episodes:app") as server:
        rows = asyncio.run(measure(server.url, "--quick" in sys.argv))
    header = ["update, in short episodes", "options", "updates", "trainer waits", "long groups"]
    header += ["mean age of a short group", "tokens masked"]
    show("Long episodes", [*header, "under 10%, and 10.5% to 14.5%"], rows)


if __name__ == "__main__":
    main()
