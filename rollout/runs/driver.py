"""Sees a plan done: finds what is owed, shares each env among its cells, and stores the rows."""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, fields, replace
from time import monotonic

import anyio

from rollout_transports.errors import RolloutError, UsageError

from ..episodes.budget import FailureBudget
from ..episodes.cluster import require_cluster
from ..episodes.player import Job
from ..pool.stats import PoolStats
from .engine import Engine, EngineCluster, LocalEngine, Stage, make_pool
from .episode_set import EpisodeSet
from .format import Cell, Manifest, Row
from .plan import CellSpec, EnvSpec, RunPlan
from .reader import read_lines
from .result import CellResult, RunResult
from .resume import describe_cell, next_manifest, stored_manifest
from .rows import error_text
from .splits import fetch_split
from .tasks import Numbered, Split, TaskSet
from .writer import RunWriter


@dataclass(eq=False)
class _Lane:
    """One cell's way through its tasks."""

    spec: CellSpec
    tasks: TaskSet
    record: Cell
    result: CellResult
    budget: FailureBudget
    jobs: Iterator[Job]
    playing: int = 0

    @property
    def owed(self) -> int:
        return max(self.result.planned - self.result.finished, 0)

    def stop(self, error: BaseException) -> None:
        reason = str(error) if isinstance(error, RolloutError) else error_text(error)
        self.result.stopped = self.result.stopped or reason


class Driver:
    """`result` is current at every moment, so it also tells how far an interrupted run came."""

    def __init__(
        self, plan: RunPlan, engine: Engine | None = None, *, ray: EngineCluster | None = None
    ) -> None:
        require_cluster(ray)
        self.result = RunResult(directory=plan.out)
        self.started = False
        """Whether the plan has been accepted and the stored episodes counted."""
        self._plan = plan
        self._engine = engine or LocalEngine()
        self._ray = ray
        self._envs: list[tuple[EnvSpec, list[_Lane]]] = []
        self._lanes: dict[str, _Lane] = {}
        self._stored = EpisodeSet()
        self._stages: list[Stage] = []
        self._writer: RunWriter | None = None

    async def survey(self) -> RunResult:
        """Work out what is owed, and neither play nor write."""
        await self._lay_out()
        await self._take_stock()
        return self.result

    async def run(self) -> RunResult:
        await self._lay_out()
        async with AsyncExitStack() as stack:
            if self._ray:
                self._engine = await stack.enter_async_context(self._ray._engine(self._plan))
            if self._plan.out is not None:
                self._writer = stack.enter_context(RunWriter(self._plan.out))
            manifest, intact = await self._take_stock()
            if self._writer:
                self._writer.write_manifest(manifest)
                if intact is None:
                    self._writer.set_aside(self._to_retry)
                self._writer.start(intact)
            self.started = True
            await self._play()
        if self.result.error:
            raise RolloutError(self.result.error)
        return self.result

    async def _lay_out(self) -> None:
        """Whatever is wrong with the plan comes out here, before anything is played or written."""
        for part in self._plan.envs:
            make_pool(part.env, part.env.targets)
            for cell in part.cells:
                cell.policy.load(part.env.targets[0], part.env.adapter)
        for part in self._plan.envs:
            env, source = part.env, part.tasks
            tasks = await fetch_split(env, source) if isinstance(source, Split) else source
            digest = tasks.digest(tasks.count)
            lanes = [self._lane(env, tasks, digest, cell) for cell in part.cells]
            self._envs.append((env, lanes))
            self._lanes |= {lane.spec.id: lane for lane in lanes}
        self.result.cells = [lane.result for lane in self._lanes.values()]

    def _lane(self, env: EnvSpec, tasks: TaskSet, digest: str, cell: CellSpec) -> _Lane:
        if isinstance(tasks, Numbered) and tasks.key in cell.reset and tasks.count > 1:
            raise UsageError(
                f"reset sets {tasks.key}, so all {tasks.count} tasks would be the same; "
                "to repeat one task, ask for 1 episode and more samples"
            )
        cell = replace(cell, first_task={**next(iter(tasks)), **cell.reset})
        record = describe_cell(env, tasks, digest, cell)
        result = CellResult(
            id=cell.id,
            env=record.env,
            policy=record.policy,
            params=record.params,
            planned=record.episodes,
            _max_failure_rate=self._plan.max_failure_rate,
        )
        jobs = (
            Job({**task, **cell.reset}, index, sample)
            for index, task in enumerate(tasks)
            for sample in range(cell.samples)
            if not self._stored.has(cell.id, index, sample)
        )
        return _Lane(cell, tasks, record, result, FailureBudget(self._plan.max_failure_rate), jobs)

    async def _take_stock(self) -> tuple[Manifest, int | None]:
        """The manifest to write, and the bytes of rows to keep, or `None` if some are retried."""
        out, seen, begun, intact, retrying = self._plan.out, EpisodeSet(), set(), 0, False
        old = stored_manifest(out)
        for number, (row, line) in enumerate(read_lines(out) if out and old else ()):
            intact += len(line)
            if number % 1000 == 0:
                await asyncio.sleep(0)  # for Ctrl-C
            if row is None or not seen.add(row.cell, row.task_index, row.sample):
                continue
            if self._to_retry(row):
                retrying = True
                continue
            begun.add(row.cell)
            self._stored.add(row.cell, row.task_index, row.sample)
            if lane := self._lanes.get(row.cell):
                lane.result._count(row)
                lane.result.resumed += 1
        cells = [(lane.record, lane.tasks) for lane in self._lanes.values()]
        return next_manifest(self._plan, old, begun, cells), None if retrying else intact

    def _to_retry(self, row: Row) -> bool:
        return self._plan.retry_failed and row.failed and row.cell in self._lanes

    async def _play(self) -> None:
        began = monotonic()
        try:
            async with anyio.create_task_group() as envs:
                self._scope = envs.cancel_scope
                for env, lanes in self._envs:
                    if owing := [lane for lane in lanes if lane.owed]:
                        envs.start_soon(self._play_env, env, owing)
        finally:
            self.result.seconds = monotonic() - began
            self.result.stats = _total([stage.stats() for stage in self._stages])

    async def _play_env(self, env: EnvSpec, lanes: list[_Lane]) -> None:
        env = replace(env, concurrency=min(env.concurrency, sum(lane.owed for lane in lanes)))
        try:
            async with self._engine.open(env, [lane.spec for lane in lanes]) as stage:
                self._stages.append(stage)
                queue = list(lanes)
                async with anyio.create_task_group() as workers:
                    for _ in range(env.concurrency):
                        workers.start_soon(self._work, stage, queue)
        except Exception as error:
            for lane in lanes:
                lane.stop(error)

    async def _work(self, stage: Stage, queue: list[_Lane]) -> None:
        """Fill one of the env's sessions, always from the cell that holds the fewest."""
        while queue and not self.result.error:
            lane = min(queue, key=lambda lane: lane.playing)
            queue.remove(lane)
            if lane.result.stopped or (job := next(lane.jobs, None)) is None:
                continue
            queue.append(lane)  # at the back, so that equals take turns
            lane.playing += 1
            try:
                self._record(lane, await stage.play(lane.spec.id, job))
            except (Exception, asyncio.CancelledError) as error:
                task = asyncio.current_task()
                if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                    raise
                lane.stop(error)  # a policy's own cancellation too: no episode vanishes unsaid
            finally:
                lane.playing -= 1

    def _record(self, lane: _Lane, row: Row) -> None:
        """It never awaits, so an episode that has finished is stored before any cancellation."""
        try:
            if self._writer:
                self._writer.append(row)
        except RolloutError as error:
            self.result.error = str(error)
            self._scope.cancel()
            return
        lane.result._count(row)
        lane.budget.record(row.outcome if row.failed else None, row.error or "")


def _total(parts: list[PoolStats]) -> PoolStats:
    names = [each.name for each in fields(PoolStats)]
    return PoolStats(**{name: sum(getattr(part, name) for part in parts) for name in names})
