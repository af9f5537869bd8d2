"""`rollout replay`."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import anyio
import click

from rollout_transports.errors import UsageError

from ..options import ScoreOptions
from ..pages.units import counted
from ..pool.env_settings import EnvSettings
from ..runs.replay_plan import ReplayPlan, stored_addresses, with_stored_options
from ..runs.replaying import Replayer, ReplayResult, require_no_side_effects, require_secrets
from ..runs.rescoring import NewScores
from ..store.format import Cell
from ..store.reader import read_manifest, read_rows
from .flags import Command, flags_of, option
from .options import env_flags, env_settings, json_option
from .terminal import err, out, plain, show_json

_SHOWN = 100  # characters of a value
_COMMON = ["only", "out", "reset", "force", "concurrency", "score", "adapter", "volatile", "json"]


@click.command("replay", cls=Command, common=_COMMON)
@click.argument("directory", metavar="DIR", type=Path)
@click.argument("env", nargs=-1)
@option("--only NAME", "Replay only this env or cell of a sweep.")
@option(
    "--out NEW",
    "Store the new rewards of the episodes whose observations are unchanged.",
    "new",
    type=Path,
)
@option("--reset JSON", "The secret reset arguments, which are not stored.")
@option("--force", "Replay although it repeats the env's side effects.")
@option("--concurrency N", "Sessions at once.", default=16, show_default=True)
@flags_of(ScoreOptions, "scoring", "Scores")
@json_option
@env_flags(pooled=True)
def command(
    directory: Path,
    env: tuple[str, ...],
    only: str | None,
    new: Path | None,
    reset: dict[str, Any] | None,
    force: bool,
    concurrency: int,
    scoring: dict[str, Any],
    as_json: bool,
    **flags: Any,
) -> None:
    """Send DIR's actions to ENV, by default the stored address, and compare each reply.

    It exits with 1 if any reply or score differs.
    """
    cells = _choose_cells(read_manifest(directory).cells, only, bool(env or flags["command"]))
    scores = NewScores(**scoring)
    with redirect_stdout(sys.stderr):  # a function's module may print
        plans = [
            ReplayPlan(each, settings_for(each, env, flags), scores, concurrency) for each in cells
        ]
        if scores.metrics and any(plan.scoring is None for plan in plans):
            raise UsageError("a function scored these episodes; give it as --score as well")
        if new is None and any(plan.has_new_scores for plan in plans):
            raise UsageError("new scores need somewhere to go; add --out")
        for plan in () if flags["adapter"] else plans:
            plan.require_adapter()
        chosen = {cell.id for cell in cells}
        require_secrets((row for row in read_rows(directory) if row.cell in chosen), reset or {})
        if not force:
            require_no_side_effects(plans, read_rows(directory))
        replayer = Replayer(directory, plans, new, reset or {})
        anyio.run(replayer.run)
    result = replayer.result
    counts = {name: result.counts[name] for name in ("same", "different", "lost", "skipped")}
    if as_json:
        fields = [
            {"episodes": each.episodes, "episode": each.episode}
            | {name: getattr(each.first, name) for name in ("field", "step", "was", "now")}
            for each in result.fields.values()
        ]
        show_json({**counts, "stored": result.stored, "fields": fields})
    else:
        _show(result, new)
    if any(plan.scoring is None for plan in plans):
        err.print(
            "A function scored these episodes. To compare the scores too, give it as --score."
        )
    if counts["different"] and not all(plan.keeps("env_vars") for plan in plans):
        err.print("The run's env had other variables; give them as --env-var.")
    sys.exit(int(bool(counts["different"] or counts["lost"] or not counts["same"])))


def _choose_cells(cells: list[Cell], only: str | None, has_env: bool) -> list[Cell]:
    names = ", ".join(dict.fromkeys(cell.env for cell in cells))
    chosen = [cell for cell in cells if only in (None, cell.env, cell.id)]
    if only is not None and not chosen:
        raise UsageError(f"no env or cell is called {only!r}; use {names}")
    if has_env and len({cell.env for cell in chosen}) > 1:
        raise UsageError(
            f"the directory holds several envs, and ENV is one; add --only with one of {names}"
        )
    return chosen


def settings_for(cell: Cell, env: tuple[str, ...], flags: dict[str, Any]) -> EnvSettings:
    """Return the env's settings, taking from the stored cell what the flags leave out."""
    env = env if env or flags["command"] else stored_addresses(cell)
    return env_settings(env, with_stored_options(cell, flags))


def _show(result: ReplayResult, new: Path | None) -> None:
    counts = result.counts
    played = counted(counts["same"] + counts["different"], "episode")
    if counts["different"]:
        out.print(f"{counts['different']:,} of {played} differ.", style="bold red")
    elif counts["same"]:
        out.print(f"Replayed {played}: every reply is the same.", style="bold green")
    else:
        out.print("No episode could be replayed.", style="bold red")
    for name, each in sorted(result.fields.items(), key=lambda pair: -pair[1].episodes):
        where = f"step {each.first.step}" if each.first.step else "the reset"
        said = f" in {counted(each.episodes, 'episode')}, first at {where} of {each.episode}"
        out.print(
            plain("\n") + plain(_one_line(name), "bold") + plain(_one_line(said)), soft_wrap=True
        )
        # Long values are shown from just before where they part.
        same = len(os.path.commonprefix([each.first.was, each.first.now]))
        start = same - _SHOWN // 4 if same > _SHOWN // 2 else 0
        for label, value in ("was", each.first.was), ("now", each.first.now):
            shown = "…" * bool(start) + value[start : start + _SHOWN]
            shown += "…" * (len(value) > start + _SHOWN)
            out.print(plain(f"  {label} {_one_line(shown)}"), soft_wrap=True)
    notes = []
    if any(each.first.step == 0 for each in result.fields.values()):
        notes.append("A reset that differs may only be random, if the env ignores the task's seed.")
    if any(each.first.policy_could_see and name[0] != "(" for name, each in result.fields.items()):
        notes.append("If a field may change, as a clock does, add --volatile FIELD.")
    if counts["lost"]:
        lost = counted(counts["lost"], "episode")
        notes.append(
            f"Lost on the way, and so not compared: {lost}. The first: {result.first_loss}"
        )
    if counts["skipped"]:
        skipped = counted(counts["skipped"], "episode")
        notes.append(f"Skipped {skipped} that the run lost, or whose reset failed.")
    if result.fatal:
        fatal = counted(result.fatal, "episode")
        notes.append(f"Not sent again: the action that hung or crashed the env, in {fatal}.")
    if new is not None:
        notes.append(f"Stored {counted(result.stored, 'episode')} in {new}.")
    if notes:
        out.print(plain("\n" + "\n".join(notes)), soft_wrap=True)


def _one_line(text: str) -> str:
    return text.replace("\n", "\\n")
