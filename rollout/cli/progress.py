"""Runs `run`, `sweep` or `rescore` in a terminal: progress, Ctrl-C, the ending and exit code."""

import asyncio
import gc
import shlex
import sys
from collections.abc import Callable
from contextlib import aclosing, redirect_stdout
from dataclasses import asdict
from typing import Any, NoReturn

import anyio
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from rollout_transports.concurrency import TaskOwner
from rollout_transports.errors import RolloutError

from ..pool.context import TOTALS
from ..reports.wording import dollars, spent_beyond
from ..runs.driver import Driver
from ..runs.rescoring import Rescorer
from ..runs.result import CellResult, RunResult
from .terminal import INTERRUPTED, abandon_threads, err, plain, show_error, show_note

_LOG_EVERY = 15  # seconds between lines where a bar cannot be drawn
_SLOW = 10  # seconds, after which the oldest episode in play is named

Work = Driver | Rescorer
_ERROR_WIDTH = 400
# With Python's own, a tenth of a run's CPU goes to searching the objects of episodes in play.
_GC_THRESHOLDS = 10_000, 3, 3


def run_in_terminal(driver: Work, show: Callable[[RunResult, bool], None]) -> NoReturn:
    """Run the job with a progress display, and exit.

    If the job ever started, `show` is called with its result and whether Ctrl-C stopped it.
    """

    async def main() -> int:
        code = 1
        try:
            with redirect_stdout(sys.stderr):  # keep a policy's prints out of the results
                async with aclosing(TaskOwner()) as display:
                    display.spawn(_show_progress(driver))
                    code = 0 if (await driver.run()).ok else 1
        except asyncio.CancelledError:  # how the event loop passes on Ctrl-C
            code = INTERRUPTED
        except RolloutError as error:
            if not driver.started:
                raise
            driver.result.error = str(error)
        if driver.started:
            show(driver.result, interrupted := code == INTERRUPTED)
            _show_notes(driver.result, interrupted, can_retry=isinstance(driver, Driver))
        if driver.result.error:
            show_error(driver.result.error)
        if code or any("policy_error" in cell.outcomes for cell in driver.result.cells):
            abandon_threads(code)
        return code

    thresholds = gc.get_threshold()
    gc.set_threshold(*_GC_THRESHOLDS)
    try:
        sys.exit(anyio.run(main))
    except KeyboardInterrupt:  # a second Ctrl-C
        abandon_threads(INTERRUPTED)
        raise
    finally:
        gc.set_threshold(*thresholds)


async def _show_progress(driver: Work) -> None:
    while not driver.started:
        await anyio.sleep(0.05)
    cells = driver.result.cells
    if resumed := sum(cell.resumed for cell in cells):
        planned = sum(cell.planned for cell in cells)
        err.print(f"Resuming: {resumed:,} of {planned:,} episodes are already stored.")
    await (_draw_bars if err.is_interactive else _log_lines)(cells, driver)


async def _draw_bars(cells: list[CellResult], driver: Work) -> None:
    columns = (
        TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TextColumn("{task.fields[state]}", markup=False),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=err, transient=True, auto_refresh=False) as progress:
        bars = [
            progress.add_task(
                _name(cell, cells)[-40:], total=cell.planned, completed=cell.finished, state=""
            )
            for cell in cells
        ]
        while True:
            for bar, cell in zip(bars, cells, strict=True):
                waiting = len(cells) < err.height or cell.finished < cell.planned
                progress.update(
                    bar, completed=cell.finished, state=_status(cell, driver), visible=waiting
                )
            progress.refresh()
            await anyio.sleep(0.2)


async def _log_lines(cells: list[CellResult], driver: Work) -> None:
    def line(cell: CellResult) -> str:
        return f"{_name(cell, cells)}: {cell.finished:,}/{cell.planned:,} {_status(cell, driver)}"

    shown = [line(cell) for cell in cells]
    while True:
        await anyio.sleep(_LOG_EVERY)
        before, shown = shown, [line(cell) for cell in cells]
        for was, now in zip(before, shown, strict=True):
            if now != was:
                err.print(now, soft_wrap=True)


def _name(cell: CellResult, cells: list[CellResult]) -> str:
    return plain(cell.id if len(cells) > 1 else cell.policy).plain


def _status(cell: CellResult, driver: Work) -> str:
    if cell.stopped:
        return "stopped"
    reward = "" if cell.mean_reward is None else f"reward {cell.mean_reward:.3f}"
    parts = [reward, f"{cell.failed:,} failed" * bool(cell.failed)]
    if cell.cost is not None:
        parts.append(dollars(cell.cost))
    oldest = driver.oldest(cell.id) if isinstance(driver, Driver) else None
    if oldest and oldest[1] >= _SLOW:
        parts.append(f"task {oldest[0].task_index} has run for {oldest[1]:,.0f} s")
    return ", ".join(filter(None, parts))


def cell_json(cell: CellResult) -> dict[str, Any]:
    """Return a cell's public fields and properties, for `--json`."""
    names = [*vars(cell), *(k for k, v in vars(CellResult).items() if isinstance(v, property))]
    found = {name: getattr(cell, name) for name in names if name[0] != "_" and name != "figures"}
    return found | {"players": list(map(asdict, cell.players))}


def job_json(result: RunResult, interrupted: bool) -> dict[str, Any]:
    """Return what `--json` says about the job as a whole."""
    return {
        "ok": result.ok and not interrupted,
        "breaches": [] if interrupted else result.breaches,
        "notes": result.notes,
        "interrupted": interrupted,
        "error": result.error,
        "out": result.directory and str(result.directory),
        "seconds": result.seconds,
        "cost": result.cost,
        "spent": result.spent,
        "steps_per_second": steps_per_second(result),
        **{name: getattr(result.stats, name) for name in TOTALS},
    }


def half_played(cells: list[CellResult]) -> str:
    """Say what became of the episodes that had stored steps, or return "" if none had."""
    continued, restarted = sum(it.continued for it in cells), sum(it.restarted for it in cells)
    if not (continued or restarted):
        return ""
    return f"{continued:,} went on from their stored steps, and {restarted:,} started again"


def steps_per_second(result: RunResult) -> float:
    return result.stats.steps / result.seconds if result.seconds else 0.0


def _show_notes(result: RunResult, interrupted: bool, *, can_retry: bool) -> None:
    """Print what went wrong, and what to type next."""
    several = len(result.cells) > 1
    for cell in result.cells:
        prefix = f"{cell.id}: " if several else ""
        for outcome, error in {} if cell.stopped else cell.errors.items():
            show_note(f"{prefix}first {outcome}: {error[:_ERROR_WIDTH]}", "yellow")
        if (reason := cell.problem) and (cell.stopped or not (interrupted or result.error)):
            show_error(prefix + reason)
    if several and (went := half_played(result.cells)):  # a run's table says it
        show_note(f"Of the half-played episodes, {went}.")
    for note in result.notes:
        show_note(note, "yellow")
    shown = sum(cell.known_cost or 0 for cell in result.cells)
    if not several and can_retry and (spent := spent_beyond(shown, result.spent or 0)):
        show_note(spent, "yellow")  # the others print a report, which says it
    for breach in () if interrupted else result.breaches:
        show_error(breach)
    if interrupted:
        kept = "The same command goes on from here." if result.directory else "--out DIR keeps it."
        show_note(f"Interrupted. {kept}", "yellow")
    if result.directory is None:
        return
    if can_retry and (failed := sum(cell.failed for cell in result.cells)):
        show_note(f"--retry-failed goes on with the {failed:,} failed episode(s).")
    if can_retry and (paid := sum(cell.penalised for cell in result.cells)):
        show_note(f"--retry-episodes penalised plays the {paid:,} that paid the penalty again.")
    if any(cell.finished for cell in result.cells):
        show_note(f"For more: rollout report {shlex.quote(str(result.directory))}")
