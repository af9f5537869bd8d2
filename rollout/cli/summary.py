"""What `run`, `sweep` and `rescore` print at the end."""

import shlex
from dataclasses import dataclass
from typing import Any

from ..pool.context import TOTALS
from ..runs.result import CellResult, RunResult
from .terminal import show_error, show_note

_ERROR_WIDTH = 400


@dataclass(frozen=True)
class Ending:
    """How a job ended: its result, whether Ctrl-C stopped it, and the thresholds that it missed."""

    result: RunResult
    interrupted: bool
    breaches: list[str]


def cell_json(cell: CellResult) -> dict[str, Any]:
    """Return a cell's public fields and properties, for `--json`."""
    names = [*vars(cell), *(k for k, v in vars(CellResult).items() if isinstance(v, property))]
    return {name: getattr(cell, name) for name in names if name[0] != "_" and name != "figures"}


def job_json(ending: Ending) -> dict[str, Any]:
    """Return what `--json` says about the job as a whole."""
    result, interrupted = ending.result, ending.interrupted
    return {
        "ok": result.ok and not (interrupted or ending.breaches),
        "breaches": ending.breaches,
        "notes": result.notes,
        "interrupted": interrupted,
        "error": result.error,
        "out": result.directory and str(result.directory),
        "seconds": result.seconds,
        "steps_per_second": steps_per_second(result),
        **{name: getattr(result.stats, name) for name in TOTALS},
    }


def steps_per_second(result: RunResult) -> float:
    return result.stats.steps / result.seconds if result.seconds else 0.0


def show_notes(ending: Ending, *, can_retry: bool) -> None:
    """Print what went wrong, and what to type next."""
    result, interrupted = ending.result, ending.interrupted
    several = len(result.cells) > 1
    for cell in result.cells:
        prefix = f"{cell.id}: " if several else ""
        for outcome, error in {} if cell.stopped else cell.errors.items():
            show_note(f"{prefix}first {outcome}: {error[:_ERROR_WIDTH]}", "yellow")
        if (reason := cell.problem) and (cell.stopped or not (interrupted or result.error)):
            show_error(prefix + reason)
    for note in result.notes:
        show_note(note, "yellow")
    for breach in ending.breaches:
        show_error(breach)
    if interrupted:
        kept = "The same command goes on from here." if result.directory else "--out DIR keeps it."
        show_note(f"Interrupted. {kept}", "yellow")
    if result.directory is None:
        return
    if can_retry and (failed := sum(cell.failed for cell in result.cells)):
        show_note(f"--retry-failed plays the {failed:,} failed episode(s) again.")
    if can_retry and (paid := sum(cell.penalised for cell in result.cells)):
        show_note(f"--retry-episodes penalised plays the {paid:,} that paid the penalty again.")
    if any(cell.finished for cell in result.cells):
        show_note(f"For more: rollout report {shlex.quote(str(result.directory))}")
