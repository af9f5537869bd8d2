"""One level of load, as a generator in each actor."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import anyio

from rollout_transports.concurrency import TaskOwner, side_by_side

from ..loadtest import generator
from ..loadtest.barrier import SharedBarrier
from ..loadtest.level import Level
from ..loadtest.measurement import Measurement, Stop
from . import shares
from .actors import TRIES, ActorDied, Actors, Service, keeps_dying

_POLL = 0.5
_SETTLE = 1  # for the server to free the slots of a level that was broken off


async def measure(actors: Actors, level: Level, measurement: Measurement) -> None:
    """Without one of its shares a level is a lighter one, so a death starts all of it again."""
    policy = level.script.policy
    parts = level.split(shares.most_parts(actors.count, [policy]))
    recipes = []
    for part in parts:
        script = replace(part.script, policy=shares.share_policy(policy, part.part, actors.count))
        recipes.append(partial(_open, replace(part, script=script)))
    for reruns in range(TRIES):
        try:
            async with actors.open(recipes) as services:
                await _generate(services, measurement)
                return
        except ActorDied:
            vars(measurement).update(vars(Measurement(reruns=reruns + 1)))
            await anyio.sleep(_SETTLE)
    raise keeps_dying("during one level")


async def _generate(services: Sequence[Service], measurement: Measurement) -> None:
    async def everywhere(method: str, *arguments: Any) -> list[Any]:
        return await side_by_side(service.call(method, *arguments) for service in services)

    async def pass_barrier() -> None:
        await everywhere("complete")
        await everywhere("release")

    async def follow() -> None:
        finished = False
        while not finished:
            reports = await everywhere("report", measurement.stopped)
            merged = Measurement(reruns=measurement.reruns, stopped=measurement.stopped)
            for share, _ in reports:
                merged.merge(share)
            vars(measurement).update(vars(merged))
            finished = all(done for _, done in reports)

    await everywhere("start")
    await side_by_side([pass_barrier(), follow()])


class _Generator:
    def __init__(self, level: Level, tasks: TaskOwner) -> None:
        self._level = level
        self._tasks = tasks
        self._measurement = Measurement()
        self._shared = SharedBarrier(asyncio.Event(), asyncio.Event())

    async def start(self) -> None:
        work = generator.measure(self._level, self._measurement, self._shared)
        self._running = self._tasks.spawn(work)
        self._running.add_done_callback(lambda _: self._shared.complete.set())

    async def complete(self) -> None:
        await self._shared.complete.wait()

    async def release(self) -> None:
        self._shared.released.set()

    async def report(self, stopped: Stop | None) -> tuple[Measurement, bool]:
        """The figures so far, and whether they are final. One share's 429 stops them all."""
        if stopped in ("rate_limited", "threshold"):
            self._measurement.stopped = stopped
        await asyncio.wait([self._running], timeout=_POLL)
        if done := self._running.done():
            self._running.result()
        return self._measurement, done


@asynccontextmanager
async def _open(level: Level) -> AsyncIterator[_Generator]:
    async with aclosing(TaskOwner()) as tasks:
        yield _Generator(replace(level, files_per_session=1), tasks)
