"""The `load` function, and the runner that takes a load test through its levels."""

from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field, replace
from inspect import signature
from time import monotonic
from typing import Any

import anyio

from rollout_transports.concurrency import TaskOwner, run_concurrently
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import UsageError
from rollout_transports.open_files import reserve_files

from ..episodes.backend import Cluster, backend_for
from ..options import POOL_ONLY, EnvOptions, accepts
from ..options.base import require_known
from ..pool.env_settings import EnvSettings
from ..pool.targets import Targets
from . import generator
from .level import Level, Script
from .load_result import LoadResult
from .measurement import Measurement
from .options import LoadOptions
from .plan import LoadPlan, Search
from .results import Capacity, LevelResult, summarise
from .verdict import find_bottleneck, judge_level, judge_test

_DRAIN_POLL = 0.5
_THRESHOLD_POLL = 0.5
_SLOT_COUNT_RAMP = 0.3  # one worker could accept the whole of a sudden burst
_SLOT_COUNT_TRIES = 3


@accepts(LoadOptions, EnvOptions, without={"transports", *POOL_ONLY} - {"max_sessions"})
async def load(
    endpoints: Targets,
    *,
    on_level: Callable[[LevelResult], None] | None = None,
    ray: Cluster | None = None,
    **options: Any,
) -> LoadResult:
    """Load-test an env with whole episodes: connect, reset, up to `steps` steps, close.

    Args:
        endpoints: The env, as for `Pool`.
        on_level: Is called with each `LevelResult` as the level ends.
        ray: A `RayCluster`, whose actors then generate the load.
        **options: Those of `rollout load --help-all`. Lists of `sessions`, `rate`, `action` or
            `transport` make a grid. `think` may be a pair, and `thresholds` a list. `checks` is
            a list, or a dict that names them, of bounds or of functions of a `StepResult`.

    Returns:
        The figures. A server's failures are counted in them, never raised.

    Raises:
        UsageError: An option is bad.
        ConnectFailed: A server could not be started or woken.
    """
    require_known(options, signature(load).parameters)
    if not isinstance(options.get("transport"), str | None):
        options["transports"] = options.pop("transport")
    own = {name: options.pop(name) for name in LoadOptions.model_fields if name in options}
    plan = LoadPlan(EnvSettings.of(endpoints, **options), **own)
    test = LoadTest(plan, on_level=on_level, ray=ray)
    await test.run()
    return test.result()


@dataclass(frozen=True)
class RunningLevel:
    """The level that is being measured now."""

    level: Level
    repetition: int
    measurement: Measurement
    stopped_for: list[str] = field(default_factory=list)
    """The breaches for which `stop_early` ended the level."""


class LoadTest:
    """Runs a plan's levels in turn. `measure` generates each, in this process by default."""

    def __init__(
        self,
        plan: LoadPlan,
        *,
        measure: generator.Measure = generator.measure,
        on_level: Callable[[LevelResult], None] | None = None,
        ray: Cluster | None = None,
    ) -> None:
        self._backend = backend_for(ray)
        self.plan = plan
        self.levels: list[LevelResult] = []
        self.running: RunningLevel | None = None
        self._measure = measure
        self._ray = ray
        self._on_level = on_level
        self._previous = Measurement()
        self._searches: list[Capacity] = []
        self._warnings: list[str] = []
        self._finished = False

    async def run(self) -> None:
        """Start the env if need be, and run the grid of levels or the capacity searches."""
        plan = self.plan
        self._reserve_files(max(plan.sessions, default=1))  # fail before the lower levels run
        async with self._backend as backend, AsyncExitStack() as stack:
            backend.require_reachable(plan.env, own_copies=False)
            self._measure = backend.measure or self._measure
            endpoints = await stack.enter_async_context(plan.env.open_targets())
            # Wait for every replica, and restart none, since that would hide a crash.
            await run_concurrently(each.lifecycle.hand_over(restarts=False) for each in endpoints)
            await plan.find_transport(endpoints[0])
            if plan.searches:
                for script in plan.scripts:
                    if not self._must_stop_search:
                        await self._search(endpoints, script)
            else:
                await self._run_grid(endpoints)
        self._finished = True

    def result(self) -> LoadResult:
        """Return the result so far. It may be called after `run` was cancelled."""
        levels = list(self.levels)
        if self.running is not None:
            self.running.measurement.stopped = "interrupted"
            levels.append(self._judge(self.running))
        return judge_test(self.plan, levels, self._searches, self._warnings, not self._finished)

    @property
    def _must_stop_search(self) -> bool:
        """Whether the last level was stopped for a reason that also ends a search."""
        return self._previous.stopped not in (None, "threshold")

    def _ends_test(self, level: LevelResult) -> bool:
        return bool(level.stopped) or (self.plan.options.stop_early and not level.passed)

    def _reserve_files(self, files: int) -> None:
        if self._ray is None or self.plan.in_process:  # Ray actors reserve their own
            reserve_files(files)

    async def _run_grid(self, endpoints: list[Endpoint]) -> None:
        plan = self.plan
        arrivals = [(plan.ceiling, rate) for rate in plan.options.rate]
        for sessions, rate in [*arrivals, *((each, None) for each in plan.sessions)]:
            for script in plan.scripts:
                await self._run_level(plan.level(endpoints, script, sessions, rate))
                if self._ends_test(self.levels[-1]):
                    return

    async def _search(self, endpoints: list[Endpoint], script: Script) -> None:
        search = Search(self.plan.sessions[0], self.plan.ceiling)
        self._searches.append(found := Capacity(script.transport, script.name))
        held = 0
        while search.next is not None and not self._must_stop_search:
            level = self.plan.level(endpoints, script, search.next)
            try:
                self._reserve_files(level.sessions * level.files_per_session)
            except UsageError as error:
                self._warnings.append(f"The search ended early: {error}.")
                found.gave_way = "generator"
                return
            failed = await self._run_level(level)
            slots = failed.peak_sessions if failed and failed.refused else None
            held = max(held, slots or 0)
            search.record(failed is None, slots=slots)
            found.sessions = search.best
            found.gave_way = find_bottleneck(self.plan, failed) if failed else found.gave_way
            found.exact = search.next is None and found.gave_way not in (None, "generator")
        if found.gave_way == "refusals" and not self._must_stop_search:
            found.slots = await self._count_slots(level, max(held, search.best))

    async def _count_slots(self, level: Level, held: int) -> int:
        """Return the most sessions that the server holds when it is offered far more.

        Workers behind one port fill unevenly, so one refuses while others still have room.
        """
        tries = _SLOT_COUNT_TRIES
        while tries and held and not self._must_stop_search:
            probe = level.probe(min(max(3 * held, 32), self.plan.ceiling), ramp=_SLOT_COUNT_RAMP)
            try:
                self._reserve_files(probe.sessions * probe.files_per_session)
            except UsageError:
                probe = replace(probe, sessions=max(each.sessions or 0 for each in self.levels))
            await self._wait_for_free_slots(probe)
            await self._measure(probe, measured := Measurement())
            self._previous = measured
            tries = _SLOT_COUNT_TRIES if measured.peak > held else tries - 1
            held = max(held, measured.peak)
        if self._must_stop_search:
            self._warnings.append("The server stopped the count of its slots, so it may have more.")
        return held

    async def _run_level(self, level: Level) -> LevelResult | None:
        """Run the level's repetitions, and return the first that failed."""
        first = len(self.levels)
        for repetition in range(1, self.plan.options.repeat + 1):
            await self._wait_for_free_slots(level)
            self.running = running = RunningLevel(level, repetition, Measurement())
            async with aclosing(TaskOwner()) as watchers:
                if self.plan.options.stop_early:
                    watchers.spawn(self._stop_on_breach(running))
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
            if self._ends_test(self.levels[-1]):
                break
        return next((each for each in self.levels[first:] if not each.passed), None)

    async def _stop_on_breach(self, running: RunningLevel) -> None:
        level, measured = running.level, running.measurement
        while True:
            await anyio.sleep(_THRESHOLD_POLL)
            if measured.stopped or measured.seconds >= level.end:
                continue
            so_far = summarise(level, running.repetition, measured)
            thresholds = self.plan.level_thresholds
            found = (each.breach_so_far(so_far, measured.open) for each in thresholds)
            running.stopped_for[:] = filter(None, found)
            if running.stopped_for:
                measured.stopped = "threshold"

    def _judge(self, running: RunningLevel) -> LevelResult:
        level = summarise(running.level, running.repetition, running.measurement)
        return judge_level(self.plan, level, running.stopped_for)

    async def _wait_for_free_slots(self, level: Level) -> None:
        """After sessions broke off, wait until the server again admits as many as it has held."""
        previous, timeout = self._previous, self.plan.options.drain
        if not (previous.abandoned and previous.peak and timeout):
            return
        probe = level.probe(min(previous.peak, level.sessions))
        probe = replace(probe, grace=min(level.grace, timeout))
        deadline = monotonic() + timeout
        while monotonic() < deadline:
            await anyio.sleep(_DRAIN_POLL)
            await self._measure(probe, measured := Measurement())
            if not measured.refused:
                return
        self._warnings.append(
            f"Slots were still taken {timeout:g} s after a level, so the next may show refusals "
            "that this test caused; --drain sets the wait."
        )
