"""`rollout load`."""

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import anyio
import click

from rollout_transports.errors import UsageError

from ..episodes.backend import Cluster
from ..loadtest.api import LoadTest
from ..loadtest.plan import LOCAL_CEILING, REMOTE_CEILING, LoadPlan
from ..pool.env_settings import EnvSettings
from .load_view import run_in_view, show_level, show_result
from .options import COUNT, PAUSE, SECONDS, env_options, json_object, json_option, ray_options
from .terminal import INTERRUPTED, abandon_threads, err, plain, show_json

_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


def _list_of(number: Callable[[str], float]) -> Callable[[object, object, str | None], object]:
    def parse(context: object, option: object, text: str | None) -> list[float] | None:
        if text is None:
            return None
        parts = [part.strip() for part in text.rstrip(", ").split(",")]
        if any(part.startswith("0") and part.isdigit() for part in parts[1:]):
            raise click.BadParameter("commas separate levels, so write 1000 without one")
        try:
            return [number(part) for part in parts]
        except ValueError:
            raise click.BadParameter(f"{text!r} is not a number or a list like 8,16,32") from None

    return parse


def _range(context: object, option: object, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split("..", 1)]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a number or a range like 0.5..2") from None


@click.command("load")
@click.option("--action", metavar="JSON", multiple=True, help="What to send. Several make a grid.")
@click.option("--policy", metavar="MODULE:FUNCTION", help="Chooses the actions instead.")
@click.option("--task", metavar="JSON", help="The arguments of every reset.")
@click.option("--tasks", metavar="FILE", help="Reset arguments to take in turn, as for `run`.")
@click.option("--meta", metavar="COLUMN", multiple=True, help="Keep it from the env. Repeatable.")
@click.option("--steps", type=click.IntRange(min=0), metavar="K", help="Steps an episode: 10.")
@click.option("--think", callback=_range, metavar="S[..S]", help="Idle seconds before each step.")
@click.option(
    "--check",
    "checks",
    metavar="[NAME=]CHECK",
    multiple=True,
    help="On each reply: MODULE:FUNCTION, or like 'reward>=0'.",
)
@click.option("--reuse-sockets", is_flag=True, help="Keep a session's socket between episodes.")
@click.option("--sessions", callback=_list_of(int), metavar="N[,N...]", help="Sessions at once: 1.")
@click.option("--rate", callback=_list_of(float), metavar="R[,R...]", help="Arrivals a second.")
@click.option("--burst", is_flag=True, help="One episode from each session, all at once.")
@click.option("--find-capacity", is_flag=True, help="Search for the most sessions that pass.")
@click.option("--duration", type=SECONDS, metavar="S", help="Of a level: 10, or 3 in a search.")
@click.option("--ramp", type=PAUSE, metavar="S", help="Seconds to reach each level.")
@click.option("--repeat", type=COUNT, metavar="N", help="Run each level this many times.")
@click.option("--compare-transports", is_flag=True, help="Run each level over ws and over http.")
@click.option(
    "--threshold", metavar="RULE", multiple=True, help="Like 'step.p99<250ms' or 'error_rate<1%'."
)
@click.option("--stop-early", is_flag=True, help="End the test once a threshold is missed.")
@click.option("--expect-hosts", type=COUNT, metavar="N", help="Fail if fewer hosts answer.")
@click.option(
    "--max-sessions",
    type=COUNT,
    metavar="N",
    help=f"The ceiling: {REMOTE_CEILING}, or {LOCAL_CEILING} on loopback.",
)
@click.option("--grace", type=SECONDS, metavar="S", help="For episodes to finish after a level.")
@click.option("--drain", type=PAUSE, metavar="S", help="The longest wait for slots to free: 60.")
@click.option("--csv", type=_FILE, help="Write one row for each level.")
@click.option("--html", type=_FILE, help="Write a self-contained page.")
@json_option
@ray_options
@env_options()
def command(
    env: EnvSettings,
    action: tuple[str, ...],
    task: str | None,
    compare_transports: bool,
    threshold: tuple[str, ...],
    expect_hosts: int | None,
    csv: Path | None,
    html: Path | None,
    as_json: bool,
    ray: Cluster | None,
    **options: Any,
) -> None:
    """Find how many sessions an env holds, and what breaks first."""
    with redirect_stdout(sys.stderr):  # a function's module may print as it loads
        plan = LoadPlan(
            env,
            action=[json_object(each, "--action") for each in action],
            task=None if task is None else json_object(task, "--task"),
            transports=["ws", "http"] if compare_transports else None,
            thresholds=[*threshold, *([f"hosts>={expect_hosts}"] if expect_hosts else [])],
            **options,
        )
    _check_outputs([path for path in (csv, html) if path])

    test = LoadTest(plan, on_level=show_level, ray=ray)
    with suppress(KeyboardInterrupt), redirect_stdout(sys.stderr):  # a policy may print
        anyio.run(run_in_view, test)
    result = test.result()

    show_json(result.to_dict()) if as_json else show_result(result)
    for warning in result.warnings:
        err.print(plain(f"Warning: {warning}", "yellow"))
    for path, write in ((csv, result.write_csv), (html, result.write_html)):
        if path:
            write(path)
            err.print(plain(f"Wrote {path}"), soft_wrap=True)
    code = INTERRUPTED if result.interrupted else 0 if result.passed else 1
    abandon_threads(code)
    raise SystemExit(code)


def _check_outputs(paths: list[Path]) -> None:
    """Now, so that a long test does not end with nowhere to go."""
    if len({path.resolve() for path in paths}) < len(paths):
        raise UsageError("--csv and --html name the same file; give each its own")
    for path in paths:
        folder = next(each for each in path.absolute().parents if each.exists())
        if not (path.exists() or (folder.is_dir() and os.access(folder, os.W_OK))):
            raise UsageError(f"cannot write {path}: {folder} is not a writable folder")
