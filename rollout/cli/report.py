"""`rollout report`."""

import sys
from pathlib import Path
from typing import Any

import click

from rollout_transports.errors import RolloutError, UsageError

from ..reports.api import report
from .flags import COUNT, Command
from .options import figure_options, gate_options, json_option
from .report_tables import show_scores
from .terminal import show_error, show_json, show_note

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("report", cls=Command)
@click.argument("directories", metavar="DIR...", nargs=-1, required=True)
@click.option("--html", type=_FILE, help="The page. DIR/report.html, or ./report.html for several.")
@click.option("--no-html", is_flag=True, help="Write no page.")
@click.option("--csv", type=_FILE, help="Write one line for each policy on each env.")
@click.option("--episodes-csv", type=_FILE, help="Write one line for each episode.")
@figure_options
@click.option("-k", type=COUNT, metavar="K", multiple=True, help="Give pass@K. Repeatable.")
@gate_options
@json_option
def command(
    directories: tuple[str, ...],
    html: Path | None,
    no_html: bool,
    csv: Path | None,
    episodes_csv: Path | None,
    gate: dict[str, Any],
    as_json: bool,
    **figures: Any,
) -> None:
    """Score and compare runs, as tables and one HTML page."""
    if html and no_html:
        raise UsageError("--html and --no-html are both given; drop one")
    if not (html or no_html):
        html = Path(directories[0] if len(directories) == 1 else "", "report.html")
    paths = [path.resolve() for path in (html, csv, episodes_csv) if path]
    if len(set(paths)) < len(paths):
        raise UsageError("two outputs have the same path; give each its own")

    result = report(*directories, **figures, **gate)
    if as_json:
        show_json(result.to_dict())
    else:
        show_scores(result)
    for option, path, write in (
        ("--html", html, result.write_html),
        ("--csv", csv, result.write_csv),
        ("--episodes-csv", episodes_csv, result.write_episodes_csv),
    ):
        if path:
            try:
                write(path)
            except OSError as error:
                raise RolloutError(
                    f"cannot write {path} ({error.strerror}); give {option} another path"
                ) from None
            show_note(f"Wrote {path}")
    for breach in result.breaches:
        show_error(breach)
    sys.exit(0 if result.ok else 1)
