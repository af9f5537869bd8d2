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
from .flags import PAUSE, json_object, option
from .load_view import run_in_view, show_level, show_result
from .options import env_options, json_option, ray_options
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
@option("--policy MODULE:FUNCTION", "Chooses the actions instead.")
@click.option("--task", metavar="JSON", help="The arguments of every reset.")
@option("--tasks FILE", "Reset arguments to take in turn, as for `run`.")
@option("--meta COLUMN", "Keep it from the env. Repeatable.", multiple=True)
@option("--steps K", "Steps an episode: 10.", type=click.IntRange(min=0))
@option("--think S[..S]", "Idle seconds before each step.", callback=_range)
@option(
    "--check [NAME=]CHECK",
    "On each reply: MODULE:FUNCTION, or like 'reward>=0'.",
    "checks",
    multiple=True,
)
@option("--reuse-sockets", "Keep a session's socket between episodes.")
@option("--sessions N[,N...]", "Sessions at once: 1.", callback=_list_of(int))
@option("--rate R[,R...]", "Arrivals a second.", callback=_list_of(float))
@option("--burst", "One episode from each session, all at once.")
@option("--find-capacity", "Search for the most sessions that pass.")
@option("--duration S", "Of a level: 10, or 3 in a search.")
@option("--ramp S", "Seconds to reach each level.", type=PAUSE)
@option("--repeat N", "Run each level this many times.")
@option("--compare-transports", "Run each level over ws and over http.")
@option("--threshold RULE", "Like 'step.p99<250ms' or 'error_rate<1%'.", multiple=True)
@option("--stop-early", "End the test once a threshold is missed.")
@option("--expect-hosts N", "Fail if fewer hosts answer.")
@option("--max-sessions N", f"The ceiling: {REMOTE_CEILING}, or {LOCAL_CEILING} on loopback.")
@option("--grace S", "For episodes to finish after a level.")
@option("--drain S", "The longest wait for slots to free: 60.", type=PAUSE)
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
