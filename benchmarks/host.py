"""The host beside the stock server: short episodes, a session's cost, and cuts."""

import asyncio
import os
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import fmean, median
from typing import Any

import psutil

import rollout
from rollout.testing import FaultRelay
from tests.support import hosted_envs
from tests.support.hosts import hosting, lines_of
from tests.support.processes import Server

from . import clients
from .table import at_most, show

ENV = "benchmarks.host_env"


async def episodes_a_second(pool: rollout.Pool, steps: int, episodes: int) -> float:
    async def policy(episode: rollout.Episode) -> Any:
        return clients.ACTION

    before, began = pool.stats().steps, time.perf_counter()
    async with rollout.collect(pool, policy, [{}] * episodes, max_steps=steps) as groups:
        async for _ in groups:
            pass
    assert pool.stats().steps - before == steps * episodes
    return episodes / (time.perf_counter() - began)


async def short_episodes() -> None:
    rows, local = [], f"local:{ENV}:app"
    async with AsyncExitStack() as stack:
        stock = stack.enter_context(Server(f"{ENV}:make_app"))
        pools = {
            "stock server": rollout.Pool(stock.url, size=16),
            "host": rollout.Pool(local, size=16),
            "`reuse=True`": rollout.Pool(local, size=16, reuse=True),
            "`pack=True`": rollout.Pool(local, size=16, pack=True),
        }
        for pool in pools.values():
            await episodes_a_second(await stack.enter_async_context(pool), 1, 32)
        for steps, episodes in (1, 320), (10, 240), (100, 96):
            runs = [
                [await episodes_a_second(pool, steps, episodes) for pool in pools.values()]
                for _ in range(3)
            ]
            rows.append([steps, *(f"{median(each):,.0f}" for each in zip(*runs, strict=True))])
    show("Episodes a second from `collect`, 16 at once", ["steps an episode", *pools], rows)


def proportional_size(processes: list[psutil.Process]) -> float:
    return sum(each.memory_full_info().pss for each in processes) / 2**20


async def one_slot(sessions: int = 256) -> None:
    began = time.perf_counter()
    with Server(f"{ENV}:make_one_slot") as stock:
        async with clients.stock_clients(stock.url, 1):
            one_import = time.perf_counter() - began
            each_server = proportional_size([psutil.Process(stock.process.pid)])
    began = time.perf_counter()
    async with clients.our_sessions(f"local:{ENV}:one_slot", sessions) as (pool, envs):
        ready = time.perf_counter() - began
        for _ in range(100):
            await pool.gather_steps(envs, [clients.ACTION] * sessions)
        each = proportional_size(psutil.Process().children(recursive=True)) / sessions
    show(
        "An env that allows one session",
        ["server", "sessions", "ready in", "memory a session", ""],
        [
            ["stock", 1, f"{one_import:.1f} s", f"{each_server:.0f} MB", ""],
            [
                "host",
                sessions,
                f"{ready:.1f} s",
                f"{each:.1f} MB",
                f"{at_most(ready - one_import, 5, ' s more')}; {at_most(each, 10, ' MB')}",
            ],
        ],
    )


async def under_cuts(url: str, log: Path, episodes: int = 2000, **options: Any) -> list[Any]:
    log.write_text("")
    async with (
        FaultRelay(url, rate=0.05) as relay,
        rollout.Pool(relay.url, size=64, **options) as pool,
        rollout.collect(pool, hosted_envs.race, [{}] * episodes) as groups,
    ):
        played = [group.episodes[0] async for group in groups]
    ran = Counter(lines_of(log, "step"))
    return [
        sum(each.outcome == "lost" for each in played),
        sum(each.attempts > 1 for each in played),
        ran.total() - sum(len(each.steps) for each in played),
        f"{fmean(e.steps[-1].reward for e in played if e.outcome == 'done'):.3f}",
    ]


def cuts() -> None:
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, "steps")).touch()
        variables = {"HOSTED_LOG": os.fspath(log)}
        with (
            Server("tests.support.hosted_openenv:stock_dice", env=variables) as stock,
            hosting(
                "tests.support.hosted_openenv:stock_dice", "--share", log, env=variables
            ) as host,
        ):
            rows = [
                [name, *asyncio.run(under_cuts(server.url, log))]
                for name, server in (("stock", stock), ("host", host))
            ]
    show(
        "2,000 unseeded episodes, half won in 1 step and half lost in 20, with 5% of requests cut",
        ["server", "lost", "restarted", "steps run and not kept", "share won"],
        rows,
    )


if __name__ == "__main__":
    asyncio.run(short_episodes())
    asyncio.run(one_slot())
    cuts()
