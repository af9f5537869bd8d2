"""`rollout rescore`."""

import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import click

from ..options import ScoreOptions
from ..runs.rescoring import Rescorer
from .flags import Command, flags_of, option
from .options import gate_options, json_option
from .progress import run_in_terminal
from .sweep import show_cells


@click.command("rescore", cls=Command)
@click.argument("directory", metavar="DIR", type=Path)
@flags_of(ScoreOptions, "scores")
@option("--out NEW", "A new directory.", type=Path, required=True)
@option("--accept-changes", "Finish NEW although a scorer has changed.")
@gate_options
@json_option
def command(
    directory: Path,
    scores: dict[str, Any],
    out: Path,
    accept_changes: bool,
    gate: dict[str, Any],
    as_json: bool,
) -> None:
    """Score DIR's episodes another way, with no env. DIR is left as it is."""
    with redirect_stdout(sys.stderr):  # a function's module may print as it loads
        rescorer = Rescorer(directory, out, accept_changes, **scores, **gate)
    run_in_terminal(rescorer, partial(show_cells, as_json=as_json))
