"""`rollout rescore`."""

import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import click

from rollout_transports.errors import UsageError

from ..episodes.figures import MAX_UNKNOWN
from ..episodes.scoring import SCORE_TIMEOUT
from ..runs.rescoring import NewScores, Rescorer
from .gate import Gate, max_unknown_option
from .options import SECONDS, json_option, score_options
from .progress import run_in_terminal
from .sweep import show_cells


@click.command("rescore")
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
@score_options
@click.option(
    "--out", type=click.Path(path_type=Path), metavar="NEW", required=True, help="A new directory."
)
@click.option(
    "--score-timeout",
    type=SECONDS,
    default=SCORE_TIMEOUT,
    metavar="S",
    help="Leave an episode unscored if its scorer takes longer.",
)
@click.option("--accept-changes", is_flag=True, help="Finish NEW although a scorer has changed.")
@max_unknown_option
@json_option
def command(
    directory: Path,
    score: Any,
    metrics: dict[str, Any],
    missing_reward: float | None,
    out: Path,
    score_timeout: float,
    accept_changes: bool,
    max_unknown: float | None,
    as_json: bool,
) -> None:
    """Score DIR's episodes another way, with no env. DIR is left as it is."""
    if score is None and missing_reward is None and not metrics:
        raise UsageError("there is nothing to change; give --score, --metric or --missing-reward")
    with redirect_stdout(sys.stderr):  # a function's module may print as it loads
        scores = NewScores(score, metrics, missing_reward, score_timeout)
        most = MAX_UNKNOWN if max_unknown is None else max_unknown
        rescorer = Rescorer(directory, out, scores, max_unknown=most, accept_changes=accept_changes)
    run_in_terminal(rescorer, Gate(False, []), partial(show_cells, as_json=as_json))
