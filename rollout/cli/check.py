"""`rollout check`."""

from functools import partial

import anyio
import click
from rich.table import Table
from rich.text import Text

from rollout_envs.adapter import Adapter, action_schema

from ..episodes.named_policies import find_policy
from ..inspection.advice import as_flags, as_python
from ..inspection.api import MAX_SESSIONS, STEPS, check
from ..inspection.findings import CheckReport
from ..pool.env_settings import EnvSettings
from .options import COUNT, env_options, json_object, json_option
from .terminal import err, out, plain, show_error, show_json

_VERDICTS = {
    "honours_seed": "Honours the seed",
    "isolated": "Sessions isolated",
    "clean_reset": "Reset starts clean",
    "replayable": "Replay is safe",
    "attach": "Attach works",
}
_ANSWERS = {True: ("yes", "green"), False: ("no", "red"), None: ("unknown", "yellow")}


@click.command("check")
@env_options()
@click.option("--action", metavar="JSON", multiple=True, help="An action to play. Repeatable.")
@click.option("--policy", metavar="MODULE:FUNCTION", help="Chooses the actions instead.")
@click.option("--reset", metavar="JSON", help="The reset's arguments. A seed is added.")
@click.option(
    "--steps",
    type=COUNT,
    metavar="K",
    default=STEPS,
    help=f"Steps in each run.  [default: {STEPS}]",
)
@click.option(
    "--max-sessions",
    type=COUNT,
    metavar="N",
    default=MAX_SESSIONS,
    help=f"Where the capacity probe stops.  [default: {MAX_SESSIONS}]",
)
@json_option
def command(
    env: EnvSettings,
    action: tuple[str, ...],
    policy: str | None,
    reset: str | None,
    steps: int,
    max_sessions: int,
    as_json: bool,
) -> None:
    """Find out what an env is and whether to trust it.

    One short episode is played 20 times or more, so give actions that are harmless to repeat.
    """
    target, *others = env.targets
    if others:
        raise click.UsageError("A check is of one ENV; check each in turn.")
    work = partial(
        check,
        target,
        actions=[json_object(each, "--action") for each in action],
        policy=find_policy(policy, env) if policy else None,
        task=json_object(reset, "--reset") if reset else None,
        steps=steps,
        max_sessions=max_sessions,
        adapter=env.adapter,
        transport=env.transport,
        timeouts=env.timeouts,
        max_reply_bytes=env.max_reply_bytes,
    )
    with err.status(plain(f"Checking {target.label}")):
        report = anyio.run(work)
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
    at_least = f"at least {report.sessions_opened}" if report.sessions_opened else "unknown"
    row("Capacity", report.capacity or at_least, "capacity")
    if report.latency:
        medians = (f"{kind} {seconds * 1000:,.1f} ms" for kind, seconds in report.latency.items())
        row("Median latency", ", ".join(medians))
    if "replayable" in report.notes:
        row("Volatile fields", ", ".join(report.volatile) or "none", "volatile")
    for finding, label in _VERDICTS.items():
        if finding in report.notes:
            answer, style = _ANSWERS[getattr(report, finding)]
            row(label, answer, finding, style)
    return table


def _action_fields(report: CheckReport) -> str:
    match report.schema:
        case {"action": {"properties": dict()}}:
            return ", ".join(action_schema(Adapter(), report.schema)["properties"]) or "no fields"
    return "unknown (the server gives no schema)"
