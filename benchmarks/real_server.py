"""Both clients against one real openenv process: speed, and wrong episodes under cuts."""

import asyncio
from collections import Counter
from contextlib import suppress
from statistics import median
from typing import Any

from openenv.core.generic_client import GenericEnvClient

import rollout
from rollout.testing import FaultRelay
from tests.support import history
from tests.support.processes import Server

from . import clients
from .table import show


async def stock_episode(url: str, task: dict[str, Any]) -> rollout.Episode:
    """The loop that people write: when a call fails, connect again and repeat it."""
    client, episode = GenericEnvClient(base_url=url), rollout.Episode(task)

    async def persist(call: Any) -> Any:
        for _ in range(9):
            with suppress(Exception):
                return await call()
            await client.disconnect()
        return await call()

    episode.first = await persist(lambda: client.reset(**task))
    for _ in range(10):
        action = await history.policy(episode)
        result = await persist(lambda: client.step(action))  # noqa: B023
        episode.steps.append(rollout.Step(action, result.observation, result.reward, result.done))
    await client.close()
    episode.outcome = "done"
    return episode


async def under_cuts(url: str, *, seeded: bool) -> list[list[Any]]:
    tasks, played = history.seeds(200), {}
    async with FaultRelay(url, rate=0.02) as relay:
        played["stock, reconnect and resend"] = [
            await stock_episode(relay.url, task) for task in tasks
        ]
    async with FaultRelay(url, rate=0.02) as relay, rollout.Pool(relay.url, size=32) as pool:
        played["rollout"] = await history.collect_all(pool, tasks)
    rows = []
    for client, episodes in played.items():
        verdicts = Counter(
            history.is_genuine(each, seeded=seeded) if each.outcome == "done" else None
            for each in episodes
        )
        restarts = sum(each.attempts - 1 for each in episodes)
        env = "seeded" if seeded else "ignores its seed"
        rows.append([env, client, verdicts[True], verdicts[False], verdicts[None], restarts])
    return rows


def main() -> None:
    with Server(history.APP) as server:
        ways = {"stock": clients.stock, "rollout": clients.gather_steps}
        runs = [[asyncio.run(way(server.url, 256, 40)) for way in ways.values()] for _ in range(3)]
        speeds = [median(run.steps / run.wall for run in each) for each in zip(*runs, strict=True)]
        show(
            "One real openenv process, 256 sessions",
            ["client", "steps per second", "ratio"],
            (
                [name, f"{speed:,.0f}", f"{speed / speeds[0]:.2f}x"]
                for name, speed in zip(ways, speeds, strict=True)
            ),
        )
        show(
            "200 episodes of 10 steps, with 2% of requests cut",
            ["env", "client", "right", "wrong", "lost", "restarts"],
            asyncio.run(under_cuts(server.url, seeded=True))
            + asyncio.run(under_cuts(f"{server.url}/unseeded", seeded=False)),
        )


if __name__ == "__main__":
    main()
