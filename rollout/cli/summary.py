"""What `run` and `sweep` print at the end."""

import shlex
from dataclasses import asdict
from typing import Any

from ..runs.result import CellResult, RunResult, why_not_ok
from .terminal import err, plain, show_error

_ERROR_WIDTH = 400


def cell_json(cell: CellResult) -> dict[str, Any]:
    public = {key: value for key, value in vars(cell).items() if not key.startswith("_")}
    return public | {"finished": cell.finished, "mean_reward": cell.mean_reward}


def call_json(result: RunResult, interrupted: bool) -> dict[str, Any]:
    totals = asdict(result.stats)
    return {
        "ok": result.ok and not interrupted,
        "interrupted": interrupted,
        "error": result.error,
        "out": result.directory and str(result.directory),
        "seconds": result.seconds,
        "steps_per_second": steps_per_second(result),
        **{key: totals[key] for key in totals if key not in ("open", "leased", "waiting")},
    }


def steps_per_second(result: RunResult) -> float:
    return result.stats.steps / result.seconds if result.seconds else 0.0


def show_notes(result: RunResult, interrupted: bool) -> None:
    """What went wrong, and what to type next."""
    several = len(result.cells) > 1
    for cell in result.cells:
        prefix = f"{cell.id}: " if several else ""
        for outcome, error in {} if cell.stopped else cell.errors.items():
            _note(f"{prefix}first {outcome}: {error[:_ERROR_WIDTH]}", "yellow")
        if (reason := why_not_ok(cell)) and (cell.stopped or not (interrupted or result.error)):
            show_error(prefix + reason)
    if interrupted:
        kept = "The same command goes on from here." if result.directory else "--out DIR keeps it."
        _note(f"Interrupted. {kept}", "yellow")
    if result.directory is None:
        return
    if failed := sum(cell.failed for cell in result.cells):
        _note(f"--retry-failed plays the {failed:,} failed episode(s) again.")
    if any(cell.finished for cell in result.cells):
        _note(f"For more: rollout report {shlex.quote(str(result.directory))}")


def _note(text: str, style: str = "") -> None:
    err.print(plain(text, style), soft_wrap=True)
