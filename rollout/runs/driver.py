"""Carries out a run: finds what is missing, shares each env among its cells, stores the rows."""

import asyncio
import warnings
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from time import monotonic

import anyio

from rollout_transports.concurrency import TaskOwner
from rollout_transports.errors import OutOfMemory, RolloutError, UsageError
from rollout_transports.hosting import DISK_CAVEATS
from rollout_transports.open_files import reserving
from rollout_transports.redaction import redacted_text

from ..agents.harness.harness import Harness
from ..agents.players import policies_in
from ..agents.policy import ModelPolicy
from ..episodes.backend import Backend, Cluster, backend_for
from ..episodes.episode import Episode, Job, Observer
from ..episodes.extra_resets import make_extra_resets
from ..episodes.files import MOST_BYTES, STORED_BYTES
from ..episodes.rules import FINISHED, FailureBudget, error_text
from ..episodes.runner import Player, Runner
from ..episodes.scheduler import Scheduler
from ..episodes.scoring import Scoring
from ..episodes.spending import Admission, Spending
from ..pool.context import sum_stats
from ..pool.env_settings import EnvSettings
from ..pool.pool import Pool
from ..store.format import RETRIED, Cell, Manifest, Row
from ..store.migration import changed_lambda
from ..store.reader import EpisodeSet, read_lines, read_retried, read_rows, read_spent, second_tries
from ..store.rows import to_row
from ..store.unfinished import Place, delete_other_cells
from ..store.writer import RunWriter
from ..tasks.task_set import NumberedTasks, TaskSet, with_task_seed
from .bottleneck import SHORTEST_RUN, Bottleneck, LoopLag, Sessions
from .cell_figures import SHARED_STATE, find_doubts
from .code_sources import drop_changed_state, run_sources
from .half_played import Failure, HalfPlayed
from .planning import CellSpec, EnvSpec, RunSpec
from .result import CellResult, RunResult, new_cell_result
from .resume import changed_code_error, describe_cell, next_manifest, plays_alike, stored_manifest
from .splits import tasks_of


@dataclass
class _CellRun:
    """The state of one cell during a run. `record` is its entry in the manifest."""

    spec: CellSpec
    tasks: TaskSet
    record: Cell
    result: CellResult
    budget: FailureBudget
    on_episode: Callable[[Episode], object] | None
    admission: Admission
    scheduler: Scheduler | None = None
    bottleneck: Bottleneck = field(default_factory=Bottleneck)
    half_played: HalfPlayed | None = None
    """It is there if the run is stored."""

    def player(self, file_bytes: int) -> Player:
        spec = self.spec
        first = spec.rules.job({**next(iter(self.tasks)), **spec.reset}, 0, 0)
        ours = isinstance(self.tasks, NumberedTasks) or "seed" not in first.task
        seeds_given = "seed" in spec.reset or not ours
        rules = spec.rules.replace(seeds_given=seeds_given, file_bytes=file_bytes)
        policy = spec.policy.policy
        return Player(policy, rules, first.task, self.admission.spending.must_see(policy))

    def jobs(self, stored: EpisodeSet) -> Iterator[Job]:
        for index, given in enumerate(self.tasks):
            task = {**given, **self.spec.reset}
            task = with_task_seed(task, index) if self.record.seeds_added else task
            missing = [
                n for n in range(self.spec.samples) if not stored.has(self.spec.id, index, n)
            ]
            for job in self.spec.rules.jobs(task, index, missing):
                if self.result.stopped:
                    return
                yield job

    def observe(self, job: Job, episode: Episode) -> None:
        if self.on_episode is not None:
            self.on_episode(episode)
        self.budget.spend(episode)

    def stop(self, error: BaseException) -> None:
        error = OutOfMemory() if isinstance(error, MemoryError) else error
        reason = str(error) if isinstance(error, RolloutError) else error_text(error)
        self.result.stopped = self.result.stopped or redacted_text(reason)


class Driver:
    """Plays a run or a sweep. `result` is always current, even if the run is interrupted."""

    def __init__(self, spec: RunSpec, ray: Cluster | None = None) -> None:
        self.result = RunResult(directory=spec.out, gate=spec.gate)
        self.started = False
        """Whether the spec has been accepted and the stored episodes counted."""
        self._spec = spec
        self._backend = backend_for(ray)
        self._in_this_process = ray is None
        self._cells: dict[str, _CellRun] = {}
        self._stored, self._had_rows = EpisodeSet(), EpisodeSet()
        self._retried_from: dict[str, int] = {}
        self._partial_groups: set[tuple[str, int]] = set()
        self._pools: list[Pool] = []
        self._server_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._writer: RunWriter | None = None
        self._lag, self._spending = LoopLag(), Spending()

    async def dry_run(self) -> RunResult:
        """Count what is planned and stored, and neither play nor write."""
        await self._list_cells()
        await self._read_directory()
        return self.result

    async def run(self) -> RunResult:
        """Play the missing episodes, and return the result.

        Raises `UsageError` if the run cannot start or resume, and `RolloutError` if the directory
        cannot be written.
        """
        await self._list_cells()
        async with AsyncExitStack() as stack:
            backend = await stack.enter_async_context(self._backend)
            for env in self._spec.envs:
                backend.require_reachable(env.settings)
            if self._spec.out is not None:
                self._writer = stack.enter_context(RunWriter(self._spec.out))
            self._manifest, intact = await self._read_directory()
            if self._writer and self._spec.out:
                self._find_half_played(self._spec.out, stack)
                self._writer.write_manifest(self._manifest)
                if intact is None:
                    self._writer.set_aside(self._to_retry)
                self._writer.start(intact)
                self._find_second_tries(self._spec.out, self._writer)
                self._spending.save = self._writer.note_spent
            watcher = await stack.enter_async_context(aclosing(TaskOwner()))
            watcher.spawn(self._lag.watch())
            self.started = True
            try:
                await self._play(backend)
            finally:
                self._finish()
        if self.result.error:
            raise RolloutError(self.result.error)
        return self.result

    def oldest(self, cell: str) -> tuple[Job, float] | None:
        """Return the cell's longest-running job, and for how many seconds it has run."""
        scheduler = self._cells[cell].scheduler
        for job, began in scheduler.unfinished.values() if scheduler else ():
            return job, monotonic() - began
        return None

    async def _list_cells(self) -> None:
        """Plan the cells, so that a bad task is found before anything is played or written."""
        for env in self._spec.envs:
            tasks = await tasks_of(env)
            digest, rate = tasks.digest(tasks.count), env.options.max_failure_rate
            for spec in env.cells:
                if isinstance(tasks, NumberedTasks) and tasks.key in spec.reset and tasks.count > 1:
                    raise UsageError(
                        f"reset sets {tasks.key}, so all {tasks.count} tasks would be the same; "
                        "to repeat one task, ask for 1 episode and more samples"
                    )
                record = describe_cell(env, tasks, digest, spec)
                result = new_cell_result(record, rate, self._spec.gate.max_unknown)
                budget, on_episode = FailureBudget(rate), env.options.on_episode
                admission = Admission(self._spending, [spec.policy.policy, *env.scoring.functions])
                cell = _CellRun(spec, tasks, record, result, budget, on_episode, admission)
                if out := self._spec.out:
                    policy = spec.policy.policy
                    is_here = self._in_this_process or self._spending.must_see(policy)
                    cell.half_played = HalfPlayed(spec, env.settings, result, out, is_here)
                self._cells[spec.id] = cell
        self.result.cells = [cell.result for cell in self._cells.values()]

    async def _read_directory(self) -> tuple[Manifest, int | None]:
        """Count the stored rows, and return the manifest to write and the bytes to keep.

        The bytes are `None` if some rows must first be set aside for a retry.
        """
        out, begun, intact, retrying = self._spec.out, set(), 0, False
        old, spending = stored_manifest(out), self._spending
        if out and old:
            self._find_partial_groups(out)
        for number, (row, line) in enumerate(read_lines(out) if out and old else ()):
            intact += len(line)
            if number % 1000 == 0:
                await asyncio.sleep(0)  # for Ctrl-C
            if row is None:
                continue
            spending.spent += row.cost or 0
            self._had_rows.add(row.cell, row.task_index, row.sample)
            if (cell := self._cells.get(row.cell)) and cell.half_played:
                cell.half_played.lengths.note(len(row.steps), row.outcome)
            if self._to_retry(row):
                retrying = True
                continue
            begun.add(row.cell)
            self._stored.add(row.cell, row.task_index, row.sample)
            if cell:
                cell.result.figures.add_row(row)
                cell.result.resumed += 1
                if row.cost is not None and row.outcome in FINISHED:
                    cell.admission.note_ended(row.cost)
        if out and old:
            self._count_earlier_spending(out)
            self._require_same_lambdas(old, begun)
        if self._spec.retry.names and not retrying:
            warnings.warn("none of the episodes to retry failed or paid a penalty", stacklevel=1)
        cells = [(cell.record, cell.tasks) for cell in self._cells.values()]
        limits = {cell.id: cell.limited_by for cell in old.cells if cell.id in begun} if old else {}
        manifest = next_manifest(self._spec, old, begun, cells)
        for cell in self._cells.values():  # their records have taken these from the stored ones
            cell.result.env = cell.record.env
            cell.result.figures.finder.replies.trial = cell.record.trial
            cell.record.limited_by = limits.get(cell.spec.id)
        return manifest, None if retrying else intact

    def _count_earlier_spending(self, out: Path) -> None:
        spending = self._spending
        spending.spent = max(spending.spent, read_spent(out))
        self.result.spent = spending.total
        unpriced = sum(cell.figures.unpriced for cell in self.result.cells)
        if unpriced and spending.is_bounded:
            self.result.notes.append(
                f"The cost of {unpriced:,} stored episode(s) is not known in full, and max_cost "
                "counts only what is."
            )

    def _require_same_lambdas(self, old: Manifest, begun: set[str]) -> None:
        """Raise `UsageError` if a nameless scorer has changed since an older release stored it."""
        stored = {cell.id: cell for cell in old.cells if cell.id in begun}
        for env in () if self._spec.storage.accept_changes else self._spec.envs:
            scorers = {name: each.function for name, each in env.scoring.scorers.items()}
            for spec in env.cells:
                if spec.id in stored and (name := changed_lambda(stored[spec.id], scorers)):
                    change = f"the function that gives the {name} has changed"
                    raise changed_code_error(f"resume {self._spec.out}", change)

    def _to_retry(self, row: Row) -> bool:
        broken = (row.cell, row.task_index) in self._partial_groups
        return broken or (self._spec.retry.wants(row) and row.cell in self._cells)

    def _find_partial_groups(self, out: Path) -> None:
        """Find the `same_start` tasks that lack a sample. Their reset is gone, so all replay."""
        wanted = {k: c.spec.samples for k, c in self._cells.items() if c.spec.rules.same_start}
        kept = Counter[tuple[str, int]]()
        for row in read_rows(out) if wanted else ():
            if row.cell in wanted:
                kept[row.cell, row.task_index] += not self._spec.retry.wants(row)
        self._partial_groups = {task for task, count in kept.items() if 0 < count < wanted[task[0]]}
        if self._partial_groups:
            warnings.warn(
                f"{len(self._partial_groups):,} task(s) lack some samples, and play all of them "
                "again so that they share a start; the earlier rows are set aside",
                stacklevel=1,
            )

    def _find_half_played(self, out: Path, stack: AsyncExitStack) -> None:
        """Find the episodes that were in play, while the manifest says what they were played by."""
        old = stored_manifest(out)
        stored = {cell.id: cell for cell in old.cells} if old else {}
        self._retried_from = {name: cell.retried_from for name, cell in stored.items()}
        delete_other_cells(out, [cell.id for cell in self._manifest.cells])
        for name, cell in self._cells.items():
            assert cell.half_played is not None
            was, moved = stored.get(name), self._spec.storage.moved
            is_same = was is not None and plays_alike(was, cell.record, cell.tasks, moved)
            cell.half_played.find_stopped(self._had_rows, is_same_cell=is_same)
            stack.callback(cell.half_played.close)

    def _find_second_tries(self, out: Path, writer: RunWriter) -> None:
        """Find the retried episodes. A cell that kept no row starts afresh, and so has none."""
        if not (retried := out / RETRIED).exists():
            return
        for cell in self._cells.values():
            if not cell.result.resumed:
                cell.record.retried_from = retried.stat().st_size
        writer.write_manifest(self._manifest)
        failed = defaultdict[str, dict[Place, Failure]](dict)
        for row, offset in read_retried(out):
            is_missing = not self._stored.has(row.cell, row.task_index, row.sample)
            if is_missing and offset >= self._retried_from.get(row.cell, 0):
                failed[row.cell][row.task_index, row.sample] = Failure.of(row, offset)
        for name, cell in self._cells.items():
            assert cell.half_played is not None
            cell.half_played.find_failed(failed[name], second_tries(out))

    def _finish(self) -> None:
        self.result.spent = self._spending.total
        find_doubts([cell.figures for cell in self.result.cells])
        for cell in self._cells.values():
            for doubt in cell.result.doubts:
                if doubt.kind == SHARED_STATE and not cell.record.shared_state:
                    cell.record.shared_state = doubt.message
        if self._pools and self._writer and not self.result.error:
            for name, sources in run_sources(self._spec).items():
                drop_changed_state(self._cells[name].record, sources)
            self._writer.write_manifest(self._manifest)

    async def _play(self, backend: Backend) -> None:
        began = monotonic()
        try:
            async with anyio.create_task_group() as envs:
                self._scope = envs.cancel_scope
                for env in self._spec.envs:
                    cells = [self._cells[spec.id] for spec in env.cells]
                    if unfinished := [cell for cell in cells if cell.result.figures.missing]:
                        envs.start_soon(self._play_env, backend, env, unfinished)
        finally:
            self.result.seconds = monotonic() - began
            for pool in self._pools:
                self.result.stats = sum_stats(self.result.stats, pool.stats())

    async def _play_env(self, backend: Backend, env: EnvSpec, cells: list[_CellRun]) -> None:
        size = min(env.settings.size, sum(cell.result.figures.missing for cell in cells))
        # Only a score's function and the run directory have any use for an episode's files.
        file_bytes = MOST_BYTES if env.scoring.is_slow else STORED_BYTES if self._writer else 0
        settings, players = replace(env.settings, size=size), [c.player(file_bytes) for c in cells]
        self._pools.append(pool := Pool.from_settings(settings))
        try:
            with reserving(sockets_for(settings, players) if self._in_this_process else 0):
                async with self._open_pool(pool):
                    async with (
                        env.scoring.opened(pool.adapter) as scoring,
                        backend.runners(pool, players, plain=not scoring.is_slow) as runners,
                    ):
                        began = monotonic()
                        try:
                            await self._play_cells(size, scoring, cells, runners)
                        finally:
                            self._find_limits(pool, cells, monotonic() - began)
                        self.result.notes.extend(_concurrency_note(env, pool))
                        if caveat := DISK_CAVEATS.get(pool.context.disk):
                            self.result.notes.append(f"{env.name}: {caveat}.")
                    for cell in (each for each in cells if not each.result.stopped):
                        seeds = isinstance(cell.tasks, NumberedTasks) and cell.tasks.key == "seed"
                        await make_extra_resets(
                            pool, cell.result.figures.finder.replies, listed=not seeds
                        )
                    if settings.shared or len(self._spec.envs) > 1:
                        await pool.lender.settle()
        except Exception as error:
            for cell in cells:
                cell.stop(error)

    def _find_limits(self, pool: Pool, cells: list[_CellRun], seconds: float) -> None:
        if seconds < SHORTEST_RUN:
            return
        size, found = pool.context.settings.size, [cell.bottleneck for cell in cells]
        are_few = pool.lender.ceiling < size or pool.stats().refusals > 0
        were_busy = sum(each.in_session for each in found) > size * seconds / 2
        were_needed = were_busy and sum(each.episodes for each in found) > size
        sessions = Sessions(size, are_few, were_needed, self._lag.seconds.mean)
        for cell in cells:
            cell.record.limited_by = cell.bottleneck.line(sessions) or cell.record.limited_by

    @asynccontextmanager
    async def _open_pool(self, pool: Pool) -> AsyncIterator[None]:
        """Open the pool, after any other env of the sweep that uses the same one-session server."""
        targets = pool.context.settings.targets if len(self._spec.envs) > 1 else ()
        labels = {
            t.label.replace("//localhost", "//127.0.0.1") for t in targets if not t.started_here
        }
        async with AsyncExitStack() as turns:
            for label in sorted(labels):
                await turns.enter_async_context(self._server_locks[label])
            async with pool:
                if labels and not await pool.lender.plays_one_at_a_time():
                    await turns.aclose()
                yield

    async def _play_cells(
        self, size: int, scoring: Scoring, cells: list[_CellRun], runners: list[Runner]
    ) -> None:
        """Keep the env's sessions filled, each time from the cell that holds the fewest."""
        queue: dict[Scheduler, Iterator[Job]] = {}
        schedulers, finished = list[Scheduler](), asyncio.Event()

        def fill() -> None:
            free = size - sum(each.playing for each in schedulers)
            while free > 0 and queue and not self.result.error:
                scheduler = min(queue, key=lambda each: each.playing)
                if job := next(jobs := queue.pop(scheduler), None):
                    queue[scheduler] = jobs  # at the back, so that equals take turns
                    scheduler.start(job)
                    free -= 1
            if not any(each.unfinished for each in schedulers):
                finished.set()

        async with AsyncExitStack() as stack:
            for cell, runner in zip(cells, runners, strict=True):
                observers: list[Observer] = [partial(self._record, cell), cell.observe]
                if cell.half_played:
                    cell.half_played.runner, runner = runner, cell.half_played
                each = Scheduler(runner, scoring, observers, cell.stop, fill, cell.admission)
                schedulers.append(each)
                cell.scheduler = await stack.enter_async_context(aclosing(each))
                queue[each] = cell.jobs(self._stored)
            stack.callback(queue.clear)
            fill()
            await finished.wait()

    def _record(self, cell: _CellRun, job: Job, episode: Episode) -> None:
        if self.result.error:
            return
        try:
            self._keep_wire(cell, episode.wire)
            if self._writer and cell.half_played:
                row = to_row(cell.spec.id, job, episode)
                cell.half_played.mark(job, episode, row)
                self._writer.append(row)
                cell.half_played.forget(job)
        except RolloutError as error:
            self.result.error = str(error)
            self._scope.cancel()
        else:
            cell.result.figures.add(job, episode)
            cell.bottleneck.add(episode)

    def _keep_wire(self, cell: _CellRun, wire: dict[str, str]) -> None:
        """Store what has been learned of the server's format, and raise if that has changed."""
        known = cell.record.wire
        # The counter's field and any second field for `done` depend on the first step: skip them.
        for key in sorted(wire.keys() & known.keys() - {"counter"}):
            if wire[key].partition(",")[0] != known[key].partition(",")[0]:
                raise UsageError(
                    f"the server's {key} is now {wire[key]!r}, and was {known[key]!r} in the "
                    "earlier episodes, so it is another server; choose another directory"
                )
        if wire.keys() - known.keys():
            cell.record.wire = wire | known
            if self._writer:
                self._writer.write_manifest(self._manifest)


def _concurrency_note(env: EnvSpec, pool: Pool) -> Iterator[str]:
    """Yield a note if fewer sessions could run at once than were asked for."""
    most, asked = pool.lender.ceiling, pool.context.settings.size
    if most >= asked:
        return
    why = "the server has no more slots; raise its max_concurrent_envs, add servers, or host it"
    if env.settings.hosted:
        why = "this machine has no memory or open files for more"
    if one_env := pool.lender.why_one_at_a_time:
        why = f"{one_env}; more servers would play more"
    elif env.settings.one_per_server:
        why = "a score from a URL needs a server for each session; add servers"
    elif not pool.stats().refusals:
        why = "that is the max_sessions"
    yield f"{env.name}: {most:,.0f} of {asked:,} sessions could run at once, because {why}."


def sockets_for(env: EnvSettings, players: list[Player]) -> int:
    """Return how many sockets are needed for the env and for the models that play it."""
    policies = (each for player in players for each in policies_in(player.policy))
    models = (each.options for each in policies if isinstance(each, ModelPolicy))
    to_models = sum(min(each.concurrency or env.size, env.size) for each in models)
    # Both ends of an agent's connections to the proxy, or a command's pipes.
    to_agents = 6 * any(isinstance(each.policy, Harness) for each in players)
    return env.size * (env.files_per_session + to_agents) + to_models
