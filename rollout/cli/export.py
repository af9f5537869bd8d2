"""`rollout export`."""

from pathlib import Path

import click

from rollout_transports.errors import UsageError

from ..pages.units import counted
from ..reports.api import output_path
from ..reports.export import Export
from ..reports.summary import distinct
from .flags import Command, option
from .terminal import show_note


@click.command("export", cls=Command)
@click.argument("directories", metavar="DIR...", nargs=-1, required=True, type=Path)
@option(
    "--format [chat|parquet]",
    "chat: JSON lines of messages and tools, for fine-tuning. parquet: a row an episode.",
    "form",
    required=True,
)
@option("--out FILE", "The file to write.", type=Path, required=True)
@option("--overwrite", "Replace that file if it exists.")
@option("--min-score R", "Only episodes with this reward or more.")
def command(
    directories: tuple[Path, ...], form: str, out: Path, overwrite: bool, min_score: float | None
) -> None:
    """Write stored episodes as chats or as a table."""
    export = Export(distinct(directories), min_score)
    try:
        if output_path(out).is_file() and not overwrite:
            raise UsageError(f"{out} exists; give --out another path, or add --overwrite")
        (export.write_chats if form == "chat" else export.write_parquet)(out)
    except OSError as error:
        raise UsageError(
            f"cannot write {out} ({error.strerror}); give --out another path"
        ) from None
    written = counted(export.counts.pop("written"), "episode")
    left = ", ".join(f"{count:,} {why}" for why, count in export.counts.items())
    show_note(f"Wrote {written} to {out}." + f" Left out: {left}." * bool(left))
