"""`rollout branch`."""

import asyncio
import shlex
import sys
from contextlib import aclosing, redirect_stdout
from pathlib import Path
from typing import Any

import anyio
import click
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from rollout_transports.concurrency import TaskOwner

from ..options import BranchOptions, ModelOptions, PolicyOptions, ScoreOptions
from ..pages.units import counted
from ..reports import wording as say
from ..runs.branch_plan import BranchPlan, as_played
from ..runs.branch_result import BranchResult
from ..runs.branch_verdict import chance_of, percent_span
from ..runs.branching import Brancher
from ..runs.rescoring import NewScores
from ..store.curves import BranchPoint
from ..store.format import Row
from .flags import Command, flags_of
from .options import env_flags, json_option
from .replay import settings_for
from .terminal import (
    INTERRUPTED,
    abandon_threads,
    err,
    out,
    plain,
    show_error,
    show_json,
    show_note,
)

_COMMON = [
    *("task", "sample", "cell", "step", "samples", "policy", "model", "base-url", "score"),
    *("success-at", "success", "force", "concurrency", "json"),
]
_BAR = 21  # characters, so one for each 5%
_AXIS = f"0%{'100%':>{_BAR - 2}}"
_LEAST_ACTION, _MOST_ACTION = 8, 60
_ERROR_WIDTH = 400


@click.command("branch", cls=Command, common=_COMMON)
@click.argument("directory", metavar="DIR", type=Path)
@click.argument("env", nargs=-1)
@flags_of(BranchOptions, "where")
@flags_of(PolicyOptions, "policy", "The policy")
@flags_of(ModelOptions, "model", "The model")
@flags_of(ScoreOptions, "scoring", "Scores")
@json_option
@env_flags(pooled=True)
def command(
    directory: Path,
    env: tuple[str, ...],
    *,
    where: dict[str, Any],
    policy: dict[str, Any],
    model: dict[str, Any],
    scoring: dict[str, Any],
    as_json: bool,
    **flags: Any,
) -> None:
    """Go on from a step of a stored episode, and give the chance of success.

    Without --step it goes on from every step, and finds where the episode was lost. ENV and the
    policy are by default the stored ones, unless they are code.
    """
    with redirect_stdout(sys.stderr):  # a function's module may print
        plan = BranchPlan(
            directory,
            BranchOptions(**where),
            lambda cell: settings_for(cell, env, as_played(cell, flags)),
            policy | model,
            NewScores(**scoring),
            has_env=bool(env or flags["command"]),
        )
    brancher = Brancher(plan)
    show_note(_announcement(brancher, plan))

    async def main() -> int:
        result, interrupted = brancher.result, False
        try:
            with redirect_stdout(sys.stderr):
                async with aclosing(TaskOwner()) as display:
                    display.spawn(_draw_progress(brancher))
                    await brancher.run()
        except asyncio.CancelledError:  # how the event loop passes on Ctrl-C
            interrupted, result.problem = True, "interrupted, so no curve is stored"
        if brancher.started:
            if as_json:
                show_json(result.to_dict() | {"interrupted": interrupted})
            else:
                _show(result, plan, brancher.has_succeeded)
            _show_notes(result, directory)
        code = INTERRUPTED if interrupted else int(not result.ok)
        if code or result.errors:
            abandon_threads(code)
        return code

    sys.exit(anyio.run(main))


def _announcement(brancher: Brancher, plan: BranchPlan) -> str:
    steps, samples = brancher.first_steps, plan.options.samples
    said = f"Playing {counted(brancher.planned, 'episode')}"
    if plan.options.step is None:
        among = f" of its {plan.last_step + 1:,}" * (len(steps) <= plan.last_step)
        said += f", {samples:,} from each of {len(steps):,}{among} step{'s' * (len(steps) > 1)}"
    if extra := brancher.most_extra:
        said += f", then at most {extra:,} more where the chance seems to fall"
    replayed = sum(steps) * samples
    return f"{said}." + f" The first {brancher.planned:,} replay {replayed:,} stored steps." * (
        replayed >= 10_000
    )


async def _draw_progress(brancher: Brancher) -> None:
    if not err.is_interactive:
        return
    columns = BarColumn(bar_width=20), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=err, transient=True, auto_refresh=False) as progress:
        bar = progress.add_task("")
        while True:
            progress.update(bar, completed=brancher.finished, total=brancher.planned, refresh=True)
            await anyio.sleep(0.2)


def _show(result: BranchResult, plan: BranchPlan, has_succeeded: bool | None) -> None:
    row = plan.row
    reward = "no reward" if row.reward is None else f"reward {row.reward:g}"
    name = f"{result.cell}:{result.task_index}.{result.sample}"
    facts = {
        "episode": f"{name}, {row.outcome} after {counted(result.steps, 'step')}, {reward}",
        "policy": result.policy,
        "success": result.success,
        "tokens": say.in_and_out(result.usage),
        "cost": "" if result.cost is None else say.dollars(result.cost),
    }
    if plan.options.step is not None and result.points:
        facts["mean reward"] = _mean(result.points[0])
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in facts.items():
        if value:
            table.add_row(label, plain(value))
    out.print(table)
    if plan.options.step is None or not result.finding:
        out.print()
        out.print(_curve_table(result, plan, has_succeeded))
    if result.finding:
        out.print(plain(f"\n{result.finding}", "bold"), soft_wrap=True)


def _curve_table(result: BranchResult, plan: BranchPlan, has_succeeded: bool | None) -> Table:
    """Lay out each step's action with the chance after it, and mark the losing step."""
    rows = {each.step: _cells(each) for each in result.points}
    if plan.options.step is None and has_succeeded is not None:
        rows[plan.last_step + 1] = {"chance": "success" if has_succeeded else "miss"}
    for step, cells in rows.items():
        cells["after"] = f"{'▶ ' * (step == result.lost_at)}{step}"
    widths = {
        name: max(len(name), *(len(cells.get(name, "")) for cells in rows.values()), 0) + 2
        for name in ("after", "chance", "95%", _AXIS, "plays", "reward")
    }
    if out.width - sum(widths.values()) < _LEAST_ACTION:  # figures are never cut for the picture
        del widths[_AXIS]
    room = min(max(out.width - sum(widths.values()), _LEAST_ACTION), _MOST_ACTION)
    after, *figures = widths
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column(after, justify="right", no_wrap=True)
    table.add_column("action", no_wrap=True, max_width=room)
    for name in figures:
        table.add_column(name, justify="left" if name == _AXIS else "right", overflow="fold")
    for step, cells in rows.items():
        shown = (cells.get(name, "") for name in figures)
        style = "bold red" * (step == result.lost_at)
        table.add_row(cells[after], _action(plan.row, step), *shown, style=style)
    return table


def _cells(point: BranchPoint) -> dict[str, str]:
    return {
        "chance": chance_of(point),
        "95%": percent_span(point.interval),
        _AXIS: _bar(point),
        "plays": f"{point.episodes:,}",
        "reward": _mean(point),
    }


def _action(row: Row, step: int) -> Text:
    if not 0 < step <= len(row.steps):
        return Text("last turn" if step else "reset", "dim")
    action = row.steps[step - 1].get("action")
    if isinstance(action, dict) and len(action) == 1:
        [action] = action.values()
    return plain(" ".join(say.compact(action)[:200].split()))


def _bar(point: BranchPoint) -> str:
    """Draw the interval, and in it the chance, which is a range if any episode is unknown."""
    marks = [" "] * _BAR
    for span, mark in (point.interval, "─"), (point.range, "━" if point.unknown else "●"):
        low, high = (round(each * (_BAR - 1)) for each in span)
        marks[low : high + 1] = mark * (high + 1 - low)
    return "".join(marks)


def _mean(point: BranchPoint) -> str:
    low, high = point.mean_range or (0, 0)
    return say.number(point.mean_reward) if low == high else say.span((low, high))


def _show_notes(result: BranchResult, directory: Path) -> None:
    for kind, error in result.errors.items():
        show_note(f"first {kind}: {error[:_ERROR_WIDTH]}", "yellow")
    for note in result.notes:
        show_note(note, "yellow")
    if result.problem:
        show_error(result.problem)
    if result.stored_in:
        show_note(f"To see it beside the transcript: rollout view {shlex.quote(str(directory))}")
