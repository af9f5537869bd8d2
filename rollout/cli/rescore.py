"""`rollout rescore`."""

import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import click

from rollout_transports.errors import UsageError

from ..episodes.scoring import SCORE_TIMEOUT
from ..runs.rescoring import NewScores, Rescorer
from .flags import option
from .gate import Gate, max_unknown_option
from .options import json_option, score_options
from .progress import run_in_terminal
from .sweep import show_cells


@click.command("rescore")
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
@score_options
@option("--out NEW", "A new directory.", type=click.Path(path_type=Path), required=True)
@option(
    "--score-timeout S",
    "Leave an episode unscored if its scorer takes longer.",
    default=SCORE_TIMEOUT,
)
@option("--accept-changes", "Finish NEW although a scorer has changed.")
@max_unknown_option()
@json_option
def command(
    directory: Path,
    score: Any,
    metrics: dict[str, Any],
    missing_reward: float | None,
    out: Path,
    score_timeout: float,
    accept_changes: bool,
    max_unknown: float,
    as_json: bool,
) -> None:
    """Score DIR's episodes another way, with no env. DIR is left as it is."""
    if score is None and missing_reward is None and not metrics:
        raise UsageError("there is nothing to change; give --score, --metric or --missing-reward")
    with redirect_stdout(sys.stderr):  # a function's module may print as it loads
        scores = NewScores(score, metrics, missing_reward, score_timeout)
        rescorer = Rescorer(directory, out, scores, max_unknown, accept_changes)
    run_in_terminal(rescorer, Gate(False, []), partial(show_cells, as_json=as_json))
