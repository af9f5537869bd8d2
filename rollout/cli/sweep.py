"""`rollout sweep`."""

import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import click
from rich.table import Table

from ..episodes.backend import Cluster
from ..reports.api import report
from ..runs.driver import Driver
from ..runs.result import RunResult
from ..runs.sweep_file import plan_sweep
from .flags import Command, option
from .options import gate_options, json_option, ray_options, storage_options
from .progress import cell_json, job_json, run_in_terminal
from .report_tables import show_scores
from .terminal import out, plain, show_json


@click.command("sweep", cls=Command)
@click.argument("file", type=click.Path(path_type=Path))
@gate_options
@storage_options
@option("--dry-run", "Print the plan and what is missing, and stop.")
@json_option
@ray_options
def command(
    file: Path,
    gate: dict[str, Any],
    storage: dict[str, Any],
    dry_run: bool,
    as_json: bool,
    ray: Cluster | None,
) -> None:
    """Play every env of a TOML file with every policy, side by side.

    The episodes go to --out, or else to the file's `out`, or else to runs/ and the file's name.
    """
    sys.path.append(str(file.parent.resolve()))  # for policies that are kept beside it
    with redirect_stdout(sys.stderr):  # a policy's module may print as it loads
        driver = Driver(plan_sweep(file, **gate, **storage), ray)
    if not dry_run:
        run_in_terminal(driver, partial(show_cells, as_json=as_json))
    plan = anyio.run(driver.dry_run)
    if as_json:
        show_json({"out": str(plan.directory), "cells": [cell_json(cell) for cell in plan.cells]})
    else:
        _show_plan(plan)


def show_cells(result: RunResult, interrupted: bool, as_json: bool) -> None:
    """Print the scores of a sweep's cells, or how far they came if it was interrupted."""
    # A report reads every row again, which Ctrl-C should not have to wait for.
    whole = not interrupted and any(cell.finished for cell in result.cells)
    bound = max(cell.max_unknown for cell in result.cells)
    scores = report(result.directory, max_unknown=bound) if whole and result.directory else None
    if as_json:
        cells = [cell_json(cell) for cell in result.cells]
        show_json(
            job_json(result, interrupted) | {"cells": cells, "report": scores and scores.to_dict()}
        )
    elif scores:
        show_scores(scores)
    else:
        _show_plan(result)


def _show_plan(result: RunResult) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column("cell", overflow="fold")
    for heading in ("episodes", "stored", "missing"):
        table.add_column(heading, justify="right", no_wrap=True)
    for cell in result.cells:
        counts = (cell.planned, cell.finished, cell.planned - cell.finished)
        table.add_row(plain(cell.id), *(f"{count:,}" for count in counts))
    out.print(table)
    missing = sum(cell.planned - cell.finished for cell in result.cells)
    out.print(plain(f"\n{missing:,} episodes to play, into {result.directory}"), soft_wrap=True)
