"""A run or a sweep in a terminal: progress, Ctrl-C, and the exit code."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import aclosing, redirect_stdout
from typing import NoReturn

import anyio
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from rollout_transports.concurrency import TaskOwner
from rollout_transports.errors import RolloutError

from ..runs.driver import Driver
from ..runs.rescoring import Rescorer
from ..runs.result import CellResult
from .summary import Ending, show_notes
from .terminal import INTERRUPTED, abandon_threads, err, plain, show_error

_LOG_EVERY = 15  # seconds between lines where a bar cannot be drawn
_SLOW = 10  # seconds, after which the oldest episode in play is named

Work = Driver | Rescorer


def run_in_terminal(driver: Work, show: Callable[[Ending], None]) -> NoReturn:
    """Run the job with a progress display, call `show` if it ever started, and exit."""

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
            interrupted = code == INTERRUPTED
            breaches = [] if interrupted else driver.result.breaches
            show(ending := Ending(driver.result, interrupted, breaches))
            show_notes(ending, can_retry=isinstance(driver, Driver))
        if driver.result.error:
            show_error(driver.result.error)
        if code or any("policy_error" in cell.outcomes for cell in driver.result.cells):
            abandon_threads(code)
        return code

    try:
        sys.exit(anyio.run(main))
    except KeyboardInterrupt:  # a second Ctrl-C
        abandon_threads(INTERRUPTED)
        raise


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
    oldest = driver.oldest(cell.id) if isinstance(driver, Driver) else None
    if oldest and oldest[1] >= _SLOW:
        parts.append(f"task {oldest[0].task_index} has run for {oldest[1]:,.0f} s")
    return ", ".join(filter(None, parts))
