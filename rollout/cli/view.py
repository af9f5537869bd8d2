"""`rollout view`."""

from pathlib import Path
from typing import Any

import anyio
import click
from rich.table import Table

from rollout_envs.listening import listen

from ..pages.units import counted
from ..reports import wording as say
from ..reports.api import checked_success
from ..reports.episode_index import EpisodeIndex
from ..reports.transcripts import IMAGE, RAW
from ..reports.viewer import serving
from .flags import Command
from .options import figure_options, json_option
from .terminal import err, out, plain, show_json

_STYLES = {
    **dict.fromkeys(("model", "tool call", "answer"), "cyan"),
    **dict.fromkeys(("call", "side call"), "bold"),
    "reasoning": "dim",
    "refused": "yellow",
}


@click.command("view", cls=Command)
@click.argument("directories", metavar="DIR...", nargs=-1, required=True, type=Path)
@click.option("--episode", metavar="ID", help="Print this one, as [CELL:]TASK[.SAMPLE], and end.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default, any free one.")
@figure_options
@json_option
def command(
    directories: tuple[Path, ...],
    episode: str | None,
    port: int,
    success_at: float,
    success: str | None,
    by: str | None,
    as_json: bool,
) -> None:
    """Browse runs or a training job, as they go on. It serves on loopback."""
    index = EpisodeIndex(directories, checked_success(success_at, success, by), by)
    if episode is not None:
        (show_json if as_json else _show)(index.episode(episode))
        return
    listener = listen("127.0.0.1", port)

    async def serve() -> None:
        async with serving(index, listener) as url:
            show_json({"url": url}) if as_json else click.echo(url)
            err.print("Open that in a browser. Ctrl-C stops it.")
            await anyio.sleep_forever()

    with listener.socket:
        index.page()  # so that a mistake shows here, and not in the browser
        anyio.run(serve)


def _show(episode: dict[str, Any]) -> None:
    reward = "no reward" if episode["reward"] is None else f"reward {say.number(episode['reward'])}"
    out.print(plain(f"{episode['id']}: {episode['outcome']}, {reward}", "bold"))
    _show_part("task", episode["task"])
    if fork := episode.get("branched_from"):
        _show_part("forked", f"from sample {fork[0]}, after {counted(fork[1], 'step')}")
    if players := episode.get("players"):
        _show_part("players", players)
    for curve in episode.get("curves", ()):
        _show_part("curve", f"{curve['policy']}: {curve['finding']}")
    for section in episode["sections"].values():
        facts = [f"{name} {section[name]}" for name in ("player", "reward") if name in section]
        if "advantage" in section:
            facts.append(f"advantage {say.number(section['advantage'], '+')}")
        out.print(plain("\n" + ", ".join([section["title"], *facts]), "bold"))
        for kind, text in section["parts"]:
            if kind not in (RAW, "tools"):
                _show_part(kind, "[image]" if kind == IMAGE else text)
    if last := [*episode.get("notes", ()), *[("error", episode["error"])] * bool(episode["error"])]:
        out.print()
        for kind, text in last:
            _show_part(kind, text)


def _show_part(kind: str, text: str) -> None:
    """Print a labelled text, indented so that it cannot pass for a heading."""
    table = Table.grid(padding=(0, 1))
    table.add_column(width=12, style="dim", justify="right")
    table.add_column(overflow="fold")
    table.add_row(kind, plain(text.expandtabs(4), _STYLES.get(kind, "")))
    out.print(table)
