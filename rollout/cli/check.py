"""`rollout check`."""

import json
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from typing import Any

import anyio
import click
from rich.table import Table
from rich.text import Text

from rollout_envs.adapters.adapter import Adapter, action_schema
from rollout_envs.adapters.schemas import variants_of
from rollout_transports.concurrency import TaskOwner

from ..inspection.advice import as_flags, as_python
from ..inspection.api import CheckOptions, check
from ..inspection.findings import CheckReport
from ..pool.env_settings import EnvSettings
from .flags import COUNT, json_object, option
from .options import env_options, json_option
from .terminal import err, out, plain, show_error, show_json

_VERDICTS = {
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


@click.command("check")
@env_options()
@click.option("--action", metavar="JSON", multiple=True, help="An action to play. Repeatable.")
@option("--policy MODULE:FUNCTION", "Chooses the actions instead; or random.")
@option("--reset JSON", "The reset's arguments. A seed is added.")
@option(
    "--steps K", "Steps in each run.", type=COUNT, default=CheckOptions().steps, show_default=True
)
@option(
    "--max-sessions N",
    "The capacity probe's bound.",
    default=CheckOptions().max_sessions,
    show_default=True,
)
@json_option
def command(
    env: EnvSettings,
    action: tuple[str, ...],
    policy: str | None,
    reset: dict[str, Any] | None,
    steps: int,
    max_sessions: int,
    as_json: bool,
) -> None:
    """Find out what an env is and whether to trust it.

    One short episode is played 50 times or more, so give actions that are harmless to repeat.
    With no action or policy, no step is taken. --policy random draws actions from the schema.
    """
    work = partial(
        check,
        env.targets,
        actions=[json_object(each, "--action") for each in action],
        policy=policy,
        task=reset or None,
        steps=steps,
        max_sessions=max_sessions,
        adapter=env.adapter,
        transport=env.transport,
        wire=env.wire,
        timeouts=env.timeouts,
        max_reply_bytes=env.options.max_reply_bytes,
    )
    report = anyio.run(_with_progress, work, f"Checking {env.label}")
    if report.settings and (adapter := click.get_current_context().params["adapter"]):
        report.settings.setdefault("adapter", adapter)

    if as_json:
        show_json(report.to_dict())
    elif report.reachable:
        out.print(_findings(report))
        if report.settings:
            for heading, text in (
                ("Python", as_python(report)),
                ("rollout run", as_flags(report)),
            ):
                out.print(f"\nSettings for {heading}:", style="bold")
                out.print(plain(text), soft_wrap=True)
    if report.problem:
        show_error(f"{report.endpoint}: {report.problem}")
        raise SystemExit(1)


async def _with_progress(work: Callable[..., Awaitable[CheckReport]], title: str) -> CheckReport:
    line, tasks = title, TaskOwner()

    def progress(doing: str) -> None:
        nonlocal line
        status.update(plain(line := f"{title}: {doing}"))

    async def print_lines() -> None:
        for seconds in count(_LINE_EVERY, _LINE_EVERY):
            await anyio.sleep(_LINE_EVERY)
            err.print(plain(f"{line} ({seconds:g} s)"), soft_wrap=True)

    with err.status(plain(title)) as status:
        if not err.is_terminal:
            tasks.spawn(print_lines())
        try:
            return await work(progress=progress)
        finally:
            await tasks.aclose()


def _findings(report: CheckReport) -> Table:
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
        row("Action", _action_fields(report))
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
    for finding, label in _VERDICTS.items():
        if finding in report.notes:
            verdict = getattr(report, finding)
            if isinstance(verdict, dict):  # the worst of them
                verdict = min(verdict.values(), key=[False, None, True].index)
            answer, style = _ANSWERS[verdict]
            row(label, answer, finding, style)
    if "order" in report.notes:  # which explains the traceback that the host has printed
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


def _action_fields(report: CheckReport) -> str:
    variants = variants_of(action_schema(Adapter(), report.schema))
    fields = {name: ", ".join(each["properties"]) for name, each in variants.items()}
    if len(fields) > 1:
        return "one of " + ", ".join(f"{name}({each})" for name, each in fields.items())
    if fields:
        return ", ".join(fields.values()) or "no fields"
    return "unknown (the server gives no schema)"
