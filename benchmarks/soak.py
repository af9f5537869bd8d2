"""A million steps over three real servers that are cut, silenced, slowed, killed and crowded.

Each episode is checked against the env's rule, which the client's recovery knows nothing of.
The faults come from a second process, so the memory, sockets and tasks shown are the client's.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

import anyio
import psutil

import rollout
from rollout.testing import FaultRelay
from tests.support import history
from tests.support.processes import Server

from .table import show

LENGTH, SERVERS, SLOTS = 20, 3, 48
FAULTS = ["before", "after", "idle"] * 3 + ["blackhole"]


async def disturb(servers: list[Server], pipe: Connection) -> None:
    draw, tally = random.Random(0), Counter[str]()

    async def restarts() -> None:
        for server, how in zip(
            itertools.cycle(servers), itertools.cycle([signal.SIGKILL, signal.SIGTERM])
        ):
            await anyio.sleep(40)
            await anyio.to_thread.run_sync(server.stop, how)
            await anyio.to_thread.run_sync(server.start)
            tally["restart"] += 1

    async def weather() -> None:
        while True:
            await anyio.sleep(5)
            for relay in relays:
                relay.delay = draw.choice([0, 0, 0, 0.02])
                relay.close_code = draw.choice([None, None, 1011, 1012])

    async def rival() -> None:
        while True:
            with suppress(rollout.RolloutError), anyio.move_on_after(8):
                async with (
                    rollout.Pool(draw.choice(servers).url, size=24) as pool,
                    AsyncExitStack() as held,
                ):
                    for _ in range(pool.size):
                        await held.enter_async_context(pool.session())
                        tally["slot taken by the rival"] += 1
                    await anyio.sleep_forever()

    async with AsyncExitStack() as stack:
        relays = [
            await stack.enter_async_context(
                FaultRelay(each.url, rate=0.002, faults=FAULTS, seed=seed)
            )
            for seed, each in enumerate(servers)
        ]
        pipe.send([relay.url for relay in relays])
        async with anyio.create_task_group() as group:
            for source in (restarts, weather, rival):
                group.start_soon(source)
            await anyio.wait_readable(pipe.fileno())
            group.cancel_scope.cancel()
    pipe.send(sum((relay.injected for relay in relays), tally))


def world(pipe: Connection) -> None:
    with ExitStack() as stack:
        servers = [
            stack.enter_context(Server(history.APP, env={"SLOTS": str(SLOTS)}))
            for _ in range(SERVERS)
        ]
        anyio.run(disturb, servers, pipe)


class Audit:
    def __init__(self, steps: int, seconds: float) -> None:
        self.goal, self.deadline = steps, time.monotonic() + seconds
        self.arrivals = bytearray()  # how often each task came back
        self.counts = Counter[str]()

    def tasks(self) -> Iterator[dict[str, Any]]:
        while self.counts["steps"] < self.goal and time.monotonic() < self.deadline:
            self.arrivals.append(0)
            yield {"seed": len(self.arrivals) - 1, "length": LENGTH}

    def check(self, episode: rollout.Episode, *, seeded: bool) -> None:
        self.arrivals[episode.task["seed"]] += 1
        self.counts["restarts"] += episode.attempts - 1
        if episode.outcome == "done":
            right = len(episode.steps) == LENGTH and history.is_genuine(episode, seeded=seeded)
            right &= episode.reward == sum(step.reward for step in episode.steps)
            self.counts["steps"] += LENGTH
        else:
            right = episode.reward is None
            self.counts["without a reward"] += 1
        self.counts["wrong"] += not right


async def soak(urls: list[str], audit: Audit) -> tuple[list[rollout.PoolStats], list[list[Any]]]:
    samples, process, started = [], psutil.Process(), time.monotonic()

    async def drive(path: str, size: int) -> rollout.PoolStats:
        timeouts = rollout.Timeouts(keepalive=2, step=60)
        async with (
            rollout.Pool([url + path for url in urls], size=size, timeouts=timeouts) as pool,
            rollout.collect(pool, history.policy, audit.tasks()) as groups,
        ):
            async for group in groups:
                audit.check(group.episodes[0], seeded=not path)
        return pool.stats()

    def sample() -> None:
        memory = f"{process.memory_info().rss / 2**20:.1f}"
        moment = [f"{time.monotonic() - started:.0f}", f"{audit.counts['steps']:,}"]
        samples.append([*moment, memory, len(process.net_connections()), len(asyncio.all_tasks())])

    drives = asyncio.gather(drive("", 128), drive("/unseeded", 32))
    while not drives.done():
        await asyncio.wait([drives], timeout=60)
        sample()
    return drives.result(), samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=float, default=600)
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    (process := context.Process(target=world, args=(far_end,))).start()
    far_end.close()
    try:
        urls = pipe.recv()
        audit = Audit(options.steps, options.seconds)
        stats, samples = asyncio.run(soak(urls, audit))
    finally:
        pipe.send("stop")
        faults = pipe.recv()
        process.join()
    verdict = {
        "wrong": audit.counts.pop("wrong"),
        "missing": audit.arrivals.count(0),
        "doubled": sum(count > 1 for count in audit.arrivals),
    }
    recovery = {
        name: sum(getattr(each, name) for each in stats) for name in ("replays", "refusals")
    }
    for title, counts in (
        (
            "Soak: the audit",
            {"episodes": len(audit.arrivals), **audit.counts, **verdict, **recovery},
        ),
        ("Soak: the faults", dict(sorted(faults.items()))),
    ):
        show(title, list(counts), [[f"{count:,}" for count in counts.values()]])
    show("Soak: the client", ["seconds", "steps", "MiB", "sockets", "tasks"], samples)
    sys.exit(any(verdict.values()))


if __name__ == "__main__":
    main()
