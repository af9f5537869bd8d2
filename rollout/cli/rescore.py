"""`rollout rescore`."""

import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import click

from rollout_transports.errors import UsageError

from ..runs.rescoring import NewScores, Rescorer
from .gate import Gate
from .options import json_option, score_options
from .progress import run_in_terminal
from .sweep import show_cells


@click.command("rescore")
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
@score_options
@click.option(
    "--out", type=click.Path(path_type=Path), metavar="NEW", required=True, help="A new directory."
)
@json_option
def command(
    directory: Path,
    score: Any,
    metrics: dict[str, Any],
    missing_reward: float | None,
    out: Path,
    as_json: bool,
) -> None:
    """Score DIR's episodes another way, with no env. DIR is left as it is."""
    if score is None and missing_reward is None and not metrics:
        raise UsageError("there is nothing to change; give --score, --metric or --missing-reward")
    with redirect_stdout(sys.stderr):  # a function's module may print as it loads
        rescorer = Rescorer(directory, out, NewScores(score, metrics, missing_reward))
    run_in_terminal(rescorer, Gate(False, []), partial(show_cells, as_json=as_json))
