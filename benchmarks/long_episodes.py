"""A trainer on tasks of which one in eight is ten times as long, against a real openenv server.

The trainer is a sleep. Each figure is of a whole run, from its first take.
"""

import asyncio
import random
import sys
import warnings
from statistics import fmean, median
from time import monotonic

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

import rollout
from tests.support.processes import Server

from .table import show

STEP_SECONDS, SHORT, LONG = 0.2, 2, 20
GROUPS, GROUP_SIZE, SESSIONS = 8, 2, 256
# The update as a share of a short episode, the feeder's options, and whether a target applies.
CASES = (
    (1, {}, True),
    (1 / 2, {}, False),
    (1 / 2, {"max_staleness": 3, "stale_turns": "keep"}, True),
    (1 / 4, {}, False),
    (1 / 4, {"max_staleness": 5, "stale_turns": "keep"}, True),
    (1, {"stale_turns": "mask"}, False),
    (1, {"max_staleness": 2, "stale_turns": "mask"}, True),
    (1, {"stale_turns": "wait"}, False),
)


class Walk(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, **kwargs):
        raise NotImplementedError("the server prefers reset_async")

    def step(self, action, **kwargs):
        raise NotImplementedError("the server prefers step_async")

    async def reset_async(self, seed=None, episode_id=None, steps=SHORT, **kwargs):
        self.left = steps
        return Observation()

    async def step_async(self, action, timeout_s=None, **kwargs):
        await asyncio.sleep(STEP_SECONDS)
        self.left -= 1
        return Observation(reward=1.0, done=not self.left)


def app():
    return create_fastapi_app(Walk, Action, Observation, max_concurrent_envs=2 * SESSIONS)


async def policy(episode):
    return rollout.Decision({}, prompt_ids=[0] * (2 * len(episode.steps) + 1), completion_ids=[0])


def tasks():
    draw = random.Random(0)
    while True:
        for steps in draw.sample([LONG] * 8 + [SHORT] * 56, 64):
            yield {"steps": steps}


async def short_episode_seconds(pool):
    """Measure a short episode, and open all the sessions on the way."""
    for count in SESSIONS, GROUPS * GROUP_SIZE:
        async with rollout.collect(pool, policy, [{"steps": SHORT}] * count) as groups:
            seconds = [group.episodes[0].seconds async for group in groups]
    return median(seconds)


async def train(pool, update, seconds, options):
    """Return the trainer's metrics, the share of long groups, and the short groups' ages."""
    long, ages, end = [], [], monotonic() + seconds
    async with rollout.Feeder(pool, policy, tasks(), group_size=GROUP_SIZE, **options) as feeder:
        while monotonic() < end:
            for group in await feeder.take(GROUPS):
                long.append(group.task["steps"] == LONG)
                if not long[-1]:
                    first = min(each.steps[0].decision.policy_version for each in group.episodes)
                    ages.append(feeder.version - first)
            await asyncio.sleep(update)
            async with feeder.updating():
                pass
        return feeder.metrics(), fmean(long), ages


async def measure(url, is_quick):
    rows = []
    for share, options, has_target in CASES:
        seconds = 5 if is_quick else 60 if has_target else 20
        async with rollout.Pool(url, size=SESSIONS) as pool:
            update = share * await short_episode_seconds(pool)
            figures, long, ages = await train(pool, update, seconds, options)
        waited = figures["trainer/waiting"]
        is_met = waited < 0.1 and abs(long - 1 / 8) <= 0.02
        rows.append(
            [
                f"{share:g}",
                ", ".join(f"`{name}={value!r}`" for name, value in options.items()) or "defaults",
                f"{figures['groups/taken'] / GROUPS:.0f}",
                f"{waited:.1%}",
                f"{long:.1%}",
                f"{fmean(age > options.get('max_staleness', 1) for age in ages):.1%}",
                f"{figures['turns/staleness']:.1f}",
                f"{figures['tokens/masked'] / figures['tokens/count']:.1%}",
                ("met" if is_met else "MISSED") if has_target and not is_quick else "",
            ]
        )
    return rows


def main():
    warnings.filterwarnings("ignore", "identical_tasks")
    with Server("benchmarks.long_episodes:app") as server:
        rows = asyncio.run(measure(server.url, "--quick" in sys.argv))
    header = ["update, in short episodes", "options", "updates", "trainer waits", "long groups"]
    header += ["short groups late", "mean age of a turn", "tokens masked"]
    show("Long episodes", [*header, "under 10%, and 10.5% to 14.5%"], rows)


if __name__ == "__main__":
    main()
