"""Runs a plan's levels in turn."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, Protocol

import anyio

from rollout_envs.registry import AdapterLike
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import UsageError
from rollout_transports.open_files import reserve_files

from ..episodes.cluster import require_cluster
from ..episodes.episode import Policy
from ..pool.settings import Timeouts
from ..pool.targets import Targets, open_targets
from . import generator
from .level import Level, Script
from .measurement import Measurement
from .plan import LoadPlan
from .results import Capacity, GaveWay, LevelResult, LoadResult, summarise
from .search import Search
from .verdict import judge_level, judge_test, what_gave_way

_DRAIN_POLL = 0.5


class LoadCluster(Protocol):
    """What a load test needs of the `ray=` that it is handed."""

    def _generators(self, plan: LoadPlan) -> AbstractAsyncContextManager[generator.Measure]: ...


async def load(
    endpoints: Targets,
    *,
    action: Any = None,
    policy: Policy | str | None = None,
    task: Mapping[str, Any] | None = None,
    steps: int | None = None,
    think: float = 0,
    sessions: int | Sequence[int] | None = None,
    rate: float | Sequence[float] | None = None,
    burst: bool = False,
    find_capacity: bool = False,
    duration: float | None = None,
    ramp: float = 0,
    repeat: int = 1,
    thresholds: str | Sequence[str] = (),
    max_sessions: int | None = None,
    grace: float | None = None,
    drain: float = 60,
    adapter: AdapterLike = None,
    transport: str | Sequence[str] = "ws",
    timeouts: Timeouts | None = None,
    on_level: Callable[[LevelResult], None] | None = None,
    ray: LoadCluster | None = None,
) -> LoadResult:
    """Load-test an env with whole episodes: connect, reset, up to `steps` steps, close.

    `sessions` play episodes back to back, or one each in a `burst`; a `rate` starts that many a
    second whatever the server does. Lists of sessions or rates, actions and transports make a
    grid. A server's failures are counted, never raised. `on_level` gets each level as it ends.
    """
    plan = LoadPlan(
        endpoints,
        action=action,
        policy=policy,
        task=task,
        steps=steps,
        think=think,
        sessions=sessions,
        rate=rate,
        burst=burst,
        find_capacity=find_capacity,
        duration=duration,
        ramp=ramp,
        repeat=repeat,
        thresholds=thresholds,
        max_sessions=max_sessions,
        grace=grace,
        drain=drain,
        adapter=adapter,
        transport=transport,
        timeouts=timeouts,
    )
    test = LoadTest(plan, on_level=on_level, ray=ray)
    await test.run()
    return test.result()


@dataclass(frozen=True)
class Running:
    level: Level
    repetition: int
    measurement: Measurement


class LoadTest:
    """`result` may be called after `run` was cancelled. `measure` says where load is generated."""

    def __init__(
        self,
        plan: LoadPlan,
        *,
        measure: generator.Measure = generator.measure,
        on_level: Callable[[LevelResult], None] | None = None,
        ray: LoadCluster | None = None,
    ) -> None:
        require_cluster(ray)
        self.plan = plan
        self.levels: list[LevelResult] = []
        self.running: Running | None = None
        self._measure = measure
        self._ray = ray
        self._on_level = on_level
        self._previous = Measurement()
        self._searches: list[Capacity] = []
        self._warnings: list[str] = []
        self._finished = False

    async def run(self) -> None:
        plan = self.plan
        self._reserve(max(plan.sessions, default=1))  # now, not after the lower levels have run
        async with AsyncExitStack() as stack:
            if self._ray:
                self._measure = await stack.enter_async_context(self._ray._generators(plan))
            opening = open_targets(plan.targets, plan.adapter, plan.timeouts)
            endpoints = await stack.enter_async_context(opening)
            await (self._search_all if plan.searches else self._run_grid)(endpoints)
        self._finished = True

    def result(self) -> LoadResult:
        levels = list(self.levels)
        if self.running is not None:
            self.running.measurement.stopped = "interrupted"
            levels.append(self._judge(self.running))
        return judge_test(
            self.plan,
            levels,
            self._searches,
            warnings=self._warnings,
            interrupted=not self._finished,
        )

    def _reserve(self, files: int) -> None:
        if self._ray is None or self.plan.embedded:  # actors see to their own
            reserve_files(files)

    async def _run_grid(self, endpoints: list[Endpoint]) -> None:
        plan = self.plan
        arrivals = [(plan.ceiling, rate) for rate in plan.options.rate]
        for sessions, rate in [*arrivals, *((each, None) for each in plan.sessions)]:
            for script in plan.scripts:
                await self._repeat(plan.level(endpoints, script, sessions, rate))
                if self._previous.stopped:
                    return

    async def _search_all(self, endpoints: list[Endpoint]) -> None:
        for script in self.plan.scripts:
            await self._search(endpoints, script)
            if self._previous.stopped:
                return

    async def _search(self, endpoints: list[Endpoint], script: Script) -> None:
        search = Search(self.plan.sessions[0], self.plan.ceiling)
        gave_way: GaveWay | None = None
        self._searches.append(Capacity(script.link.transport, script.name, 0, False, None))
        while search.next is not None and not self._previous.stopped:
            level = self.plan.level(endpoints, script, search.next)
            try:
                self._reserve(level.sessions * level.files_per_session)
            except UsageError as error:
                self._warnings.append(f"The search ended early: {error}.")
                self._searches[-1] = replace(self._searches[-1], gave_way="generator")
                return
            failed = next((each for each in await self._repeat(level) if not each.passed), None)
            slots = failed.peak_sessions if failed and failed.refused else None
            search.record(failed is None, slots=slots)
            gave_way = what_gave_way(failed) if failed else gave_way
            exact = search.next is None and gave_way not in (None, "generator")
            self._searches[-1] = replace(
                self._searches[-1], sessions=search.best, exact=exact, gave_way=gave_way
            )

    async def _repeat(self, level: Level) -> list[LevelResult]:
        first = len(self.levels)
        for repetition in range(1, self.plan.options.repeat + 1):
            await self._drain(level)
            self.running = running = Running(level, repetition, Measurement())
            await self._measure(level, running.measurement)
            self.running, self._previous = None, running.measurement
            self.levels.append(self._judge(running))
            if running.measurement.reruns:
                self._warnings.append(
                    f"A Ray actor died during level {len(self.levels)}, which was measured again "
                    "from its start; the server had already taken some load."
                )
            if self._on_level is not None:
                self._on_level(self.levels[-1])
            if running.measurement.stopped:
                break
        return self.levels[first:]

    def _judge(self, running: Running) -> LevelResult:
        level = summarise(running.level, running.repetition, running.measurement)
        return judge_level(self.plan, level)

    async def _drain(self, level: Level) -> None:
        """After sessions broke off, wait until the server again admits as many as it has held."""
        previous, patience = self._previous, self.plan.options.drain
        if not (previous.abandoned and previous.peak and patience):
            return
        probe = replace(
            level,
            script=replace(level.script, steps=0),
            sessions=min(previous.peak, level.sessions),
            rate=None,
            duration=0,
            ramp=0,
            grace=min(level.grace, patience),
        )
        deadline = monotonic() + patience
        while monotonic() < deadline:
            await anyio.sleep(_DRAIN_POLL)
            await self._measure(probe, measured := Measurement())
            if not measured.refused:
                return
        self._warnings.append(
            f"Slots were still taken {patience:g} s after a level, so the next may show refusals "
            "that this test caused; --drain sets the wait."
        )
