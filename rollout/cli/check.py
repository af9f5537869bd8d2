"""The `rollout check` command, and the table in which it shows its findings."""

import json
from contextlib import aclosing
from itertools import count
from typing import Any

import anyio
import click
from rich.table import Table
from rich.text import Text

from rollout_envs.adapters.adapter import Adapter, action_schema
from rollout_envs.adapters.schemas import variants_of
from rollout_transports.concurrency import TaskOwner

from ..inspection.api import CheckOptions, EnvCheck
from ..inspection.findings import CheckReport, as_flags, as_python
from ..pool.env_settings import EnvSettings
from .flags import Command, flags_of
from .options import env_options, json_option
from .terminal import err, out, plain, show_error, show_json

_VERDICT_LABELS = {
    "actions_arrive": "Actions arrive",
    "arguments_arrive": "Reset arguments arrive",
    "honours_seed": "Honours the seed",
    "isolated": "Sessions isolated",
    "clean_reset": "Reset starts clean",
    "replayable": "Replay is safe",
    "attach": "Attach works",
}
_ANSWERS = {True: ("yes", "green"), False: ("no", "red"), None: ("unknown", "yellow")}
_REWARDS = {
    "each_step": ("each step", ""),
    "last_step": ("only the last step", ""),
    "running_total": ("a running total", "yellow"),
    "none": ("none", "yellow"),
    None: _ANSWERS[None],
}
_LINE_EVERY = 10  # seconds
_COMMON = ["action", "policy", "reset", "steps", "max-sessions", "adapter", "token-env", "json"]


@click.command("check", cls=Command, common=_COMMON)
@env_options()
@flags_of(CheckOptions, "options")
@json_option
def command(env: EnvSettings, options: dict[str, Any], as_json: bool) -> None:
    """Find out what an env is and whether to trust it.

    One short episode is played 50 times or more, so give actions that are harmless to repeat.
    With no action or policy, no step is taken. --policy random draws actions from the schema.
    """
    report = anyio.run(_check_with_progress, env, CheckOptions(**options))
    if report.settings and env.options.adapter:  # even "generic", which may override an env's own
        report.settings.setdefault("adapter", env.options.adapter)

    if as_json:
        show_json(report.to_dict())
    elif report.reachable:
        out.print(_findings_table(report))
        if report.settings:
            for heading, format_settings in {"Python": as_python, "rollout run": as_flags}.items():
                out.print(f"\nSettings for {heading}:", style="bold")
                out.print(plain(format_settings(report)), soft_wrap=True)
    if report.problem:
        show_error(f"{report.endpoint}: {report.problem}")
        raise SystemExit(1)


async def _check_with_progress(env: EnvSettings, options: CheckOptions) -> CheckReport:
    """Run the check with a status line, which is printed at intervals if there is no terminal."""
    line = title = f"Checking {env.label}"

    def progress(doing: str) -> None:
        nonlocal line
        status.update(plain(line := f"{title}: {doing}"))

    async def print_lines() -> None:
        for seconds in count(_LINE_EVERY, _LINE_EVERY):
            await anyio.sleep(_LINE_EVERY)
            err.print(plain(f"{line} ({seconds:g} s)"), soft_wrap=True)

    with err.status(plain(title)) as status:
        async with aclosing(TaskOwner()) as tasks:
            if not err.is_terminal:
                tasks.spawn(print_lines())
            return await EnvCheck(env, options, progress).run()


def _findings_table(report: CheckReport) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")

    def row(label: str, answer: object, finding: str = "", style: str = "") -> None:
        note = report.notes.get(finding)
        table.add_row(
            label, plain(answer, style) + (plain(f" ({note})", "dim") if note else Text())
        )

    row("Endpoint", report.endpoint)
    row("Dialect", report.dialect or "unknown", "dialect")
    if report.dialect is not None:
        row("Action", _describe_action(report))
        row("Tools", "unknown" if report.tools is None else ", ".join(report.tools) or "none")
    if report.drawn_actions:
        distinct = dict.fromkeys(json.dumps(each)[:100] for each in report.drawn_actions)
        row("Drawn actions", ", ".join(list(distinct)[:5]))
    at_least = f"at least {report.sessions_opened}" if report.sessions_opened else "unknown"
    row("Capacity", report.capacity or at_least, "capacity")
    if report.latency:
        medians = (f"{kind} {seconds * 1000:,.1f} ms" for kind, seconds in report.latency.items())
        row("Median latency", ", ".join(medians))
    if "replayable" in report.notes:
        row("Volatile fields", ", ".join(report.volatile) or "none", "volatile")
    for finding, label in _VERDICT_LABELS.items():
        if finding in report.notes:
            verdict = getattr(report, finding)
            if isinstance(verdict, dict):  # show the worst verdict of any argument
                verdict = min(verdict.values(), key=[False, None, True].index)
            answer, style = _ANSWERS[verdict]
            row(label, answer, finding, style)
    if "order" in report.notes:  # this explains the traceback that the host has printed
        row("Actions", "fail out of order", "order")
    if "private_files" in report.notes:
        row("Private files", report.private_files, "private_files")
    if "rewards" in report.notes:
        answer, style = _REWARDS[report.rewards]
        row("Rewards", answer, "rewards", style)
    if report.score_candidates:
        guesses = (
            f"{spec}#PATH (not read)" if value is None else f"{spec} = {value:g}"
            for spec, value in report.score_candidates.items()
        )
        row("Possible scores", "\n".join(guesses))
        row("", "(guesses, with this episode's values; give one as --score)", style="dim")
    return table


def _describe_action(report: CheckReport) -> str:
    variants = variants_of(action_schema(Adapter(), report.schema))
    fields = {name: ", ".join(each["properties"]) for name, each in variants.items()}
    if len(fields) > 1:
        return "one of " + ", ".join(f"{name}({each})" for name, each in fields.items())
    if fields:
        return ", ".join(fields.values()) or "no fields"
    return "unknown (the server gives no schema)"
