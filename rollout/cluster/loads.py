"""Runs one level of a load test on Ray, with a load generator in each actor."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import anyio

from rollout_transports.concurrency import TaskOwner, run_concurrently

from ..loadtest import generator
from ..loadtest.generator import SharedBarrier
from ..loadtest.level import Level
from ..loadtest.measurement import Measurement, Stop
from . import shares
from .actors import MAX_TRIES, ActorDied, Actors, Service, repeated_death_error

_POLL = 0.5
_PAUSE_BEFORE_RERUN = 1  # for the server to free the slots of a level that was broken off


async def measure(actors: Actors, level: Level, measurement: Measurement) -> None:
    """Run `level` and fill in `measurement`. If an actor dies, the whole level starts again."""
    policy = level.script.policy
    parts = level.split(shares.usable_actors(actors.count, [policy]))
    factories = []
    for part in parts:
        script = replace(part.script, policy=shares.share_policy(policy, part.part, actors.count))
        factories.append(partial(_Generator, replace(part, script=script)))
    for reruns in range(MAX_TRIES):
        try:
            async with actors.open(factories) as services:
                await _generate(services, measurement)
                return
        except ActorDied:
            vars(measurement).update(vars(Measurement(reruns=reruns + 1)))
            await anyio.sleep(_PAUSE_BEFORE_RERUN)
    raise repeated_death_error("during one level")


async def _generate(services: Sequence[Service], measurement: Measurement) -> None:
    """Start all the generators, release their barrier together, and merge their reports."""

    async def call_all(method: str, *arguments: Any) -> list[Any]:
        return await run_concurrently(service.call(method, *arguments) for service in services)

    async def pass_barrier() -> None:
        await call_all("complete")
        await call_all("release")

    async def merge_reports() -> None:
        finished = False
        while not finished:
            reports = await call_all("report", measurement.stopped)
            merged = Measurement(reruns=measurement.reruns, stopped=measurement.stopped)
            for share, _ in reports:
                merged.merge(share)
            vars(measurement).update(vars(merged))
            finished = all(done for _, done in reports)

    await call_all("start")
    await run_concurrently([pass_barrier(), merge_reports()])


class _Generator(AbstractAsyncContextManager["_Generator"]):
    """The service in an actor that generates its share of the load."""

    def __init__(self, level: Level) -> None:
        self._level = replace(level, files_per_session=1)
        self._tasks = TaskOwner()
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
        """Return the figures so far, and whether they are final. Stop if another share has."""
        if stopped in ("rate_limited", "threshold"):
            self._measurement.stopped = stopped
        await asyncio.wait([self._running], timeout=_POLL)
        if done := self._running.done():
            self._running.result()
        return self._measurement, done

    async def __aexit__(self, *exc_info: object) -> None:
        await self._tasks.aclose()
