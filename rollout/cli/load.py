"""The `rollout load` command."""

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
from ..loadtest.options import LoadOptions
from ..loadtest.plan import LoadPlan
from ..pool.env_settings import EnvSettings
from .flags import Command, Decorator, flags_of, option
from .load_view import run_in_view, show_level, show_result
from .options import env_options, json_option, ray_options
from .terminal import INTERRUPTED, abandon_threads, err, plain, show_json

_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
_COMMON = [
    *("action", "policy", "steps", "sessions", "rate", "burst", "find-capacity", "duration"),
    *("threshold", "html", "json"),
]


def _parse_levels(text: str) -> list[float]:
    parts = [part.strip() for part in text.rstrip(", ").split(",")]
    if any(part.startswith("0") and part.isdigit() for part in parts[1:]):
        raise click.BadParameter("commas separate levels, so write 1000 without one")
    try:
        return [int(part) if part.isdigit() else float(part) for part in parts]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a number or a list like 8,16,32") from None


def _parse_range(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split("..", 1)]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a number or a range like 0.5..2") from None


def _numbers_flag(name: str, parse: Callable[[str], list[float]]) -> Decorator:
    """Declare the flag of an option that holds several numbers."""
    usage = f"--{name} {LoadOptions.usage(name).metavar}"
    return option(usage, LoadOptions.model_fields[name].description or "", type=parse)


@click.command("load", cls=Command, common=_COMMON)
@_numbers_flag("sessions", _parse_levels)
@_numbers_flag("rate", _parse_levels)
@_numbers_flag("think", _parse_range)
@flags_of(LoadOptions, "options", without=["sessions", "rate", "think"])
@option("--compare-transports", "Run each level over ws and over http.")
@option("--expect-hosts N", "Fail if fewer hosts answer.")
@option("--csv FILE", "Write one row for each level.", type=_FILE)
@option("--html FILE", "Write a self-contained page.", type=_FILE)
@json_option
@ray_options
@env_options()
def command(
    env: EnvSettings,
    options: dict[str, Any],
    compare_transports: bool,
    expect_hosts: int | None,
    csv: Path | None,
    html: Path | None,
    as_json: bool,
    ray: Cluster | None,
    **numbers: list[float] | None,
) -> None:
    """Find how many sessions an env holds, and what breaks first."""
    if compare_transports:
        options["transports"] = ["ws", "http"]
    if expect_hosts:
        options["thresholds"] = [*options.get("thresholds", ()), f"hosts>={expect_hosts}"]
    with redirect_stdout(sys.stderr):  # a function's module may print as it loads
        plan = LoadPlan(env, **options, **numbers)
    _require_writable([path for path in (csv, html) if path])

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


def _require_writable(paths: list[Path]) -> None:
    """Check the output paths in advance, so that a long test cannot lose its results."""
    if len({path.resolve() for path in paths}) < len(paths):
        raise UsageError("--csv and --html name the same file; give each its own")
    for path in paths:
        folder = next(each for each in path.absolute().parents if each.exists())
        if not (path.exists() or (folder.is_dir() and os.access(folder, os.W_OK))):
            raise UsageError(f"cannot write {path}: {folder} is not a writable folder")
