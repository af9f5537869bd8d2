"""The `rollout load` command, with its live progress and its final tables."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import aclosing, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import anyio
import click
from rich import box
from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rollout_transports.concurrency import TaskOwner
from rollout_transports.errors import UsageError

from ..episodes.backend import Cluster
from ..loadtest import wording
from ..loadtest.api import LoadTest, RunningLevel
from ..loadtest.load_result import LoadResult
from ..loadtest.options import LoadOptions
from ..loadtest.plan import LoadPlan
from ..loadtest.results import LevelResult, latency_of
from ..pages.units import counted, duration, percent
from ..pool.env_settings import EnvSettings
from .flags import Command, Decorator, flags_of, option
from .options import env_options, json_option, ray_options
from .terminal import INTERRUPTED, abandon_threads, err, out, plain, show_json

_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
_COMMON = [
    *("action", "policy", "steps", "sessions", "rate", "burst", "find-capacity", "duration"),
    *("threshold", "html", "json"),
]
_REDRAW_SECONDS = 0.25
_SPARK_CHARS = " ▁▂▃▄▅▆▇█"
_SPARK_WIDTH = 40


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


async def run_in_view(test: LoadTest) -> None:
    """Run the test with a live display, drawn on its loop so that each frame is consistent."""
    with Live(console=err, auto_refresh=False, transient=True, redirect_stdout=False) as live:

        async def redraw() -> None:
            while True:
                waiting = "Checking the server's slots" if test.levels else "Starting"
                live.update(_progress(test.running) if test.running else waiting, refresh=True)
                await anyio.sleep(_REDRAW_SECONDS)

        async with aclosing(TaskOwner()) as tasks:
            if err.is_terminal:
                tasks.spawn(redraw())
            await test.run()


def _progress(running: RunningLevel) -> RenderableType:
    level, measured = running.level, running.measurement
    script = level.script
    head = Table.grid(padding=(0, 2))
    head.add_row(
        _title(level.sessions, level.rate, script.transport, script.name, "bold"),
        ProgressBar(level.end or None, min(measured.seconds, level.end), width=16),
        f"{measured.seconds:.0f} s{', finishing' if measured.seconds > level.end > 0 else ''}",
    )
    recent = [each.steps for each in measured.timeline.intervals[-_SPARK_WIDTH - 1 : -1]] or [0]
    bars = "".join(_SPARK_CHARS[-(-8 * each // (max(recent) or 1))] for each in recent)
    pace = sum(recent[-4:]) / len(recent[-4:]) / measured.timeline.width
    step, lag = latency_of(measured.step), latency_of(measured.loop_lag)
    body = Table.grid(padding=(0, 2))
    body.add_column(style="dim")
    body.add_row("episodes", _outcomes(measured.succeeded, measured.refused, measured.failed))
    body.add_row("open", f"{measured.open:,}")
    body.add_row("steps/s", Text.assemble(f"{pace:<8,.0f}", (bars, "cyan")))
    body.add_row("step", f"p50 {duration(step.p50)}, p99 {duration(step.p99)}")
    body.add_row("generator", f"CPU {measured.cpu:.0%}, loop lag p95 {duration(lag.p95)}")
    return Group(head, body)


def _outcomes(succeeded: int, refused: int, failed: int) -> Text:
    return Text(", ").join(
        [
            Text(f"{succeeded:,} succeeded"),
            Text(f"{refused:,} refused", "yellow" if refused else ""),
            Text(f"{failed:,} failed", "red" if failed else ""),
        ]
    )


def show_level(level: LevelResult) -> None:
    """Print one line for a level that has ended."""
    line = _title(level.sessions, level.rate, level.transport, level.action, "dim") + ": "
    line += _outcomes(level.succeeded, level.refused, level.failed)
    if level.not_started:
        line.append(f", {level.not_started:,} not started", "yellow")
    err.print(line, soft_wrap=True)


def _title(
    sessions: int | None, rate: float | None, transport: str, action: str, style: str
) -> Text:
    action = action if len(action) <= 24 else f"{action[:23]}…"
    return plain(f"{wording.load_name(sessions, rate)}, {transport}, {action}", style)


def show_result(result: LoadResult) -> None:
    """Print the whole test's tables and its verdict."""
    levels = result.levels
    out.print(plain(f"\n{', '.join(result.endpoints)}", "bold"))
    out.print(f"{wording.settings_line(result.settings).capitalize()}.", style="dim")
    if levels:
        _show_levels(levels)
    if failures := wording.failure_totals(levels):
        table = _table(["failed", "cause", "during", "example"], numbers=[0])
        for name, phase, count, example in failures:
            table.add_row(f"{count:,}", plain(name, "red"), phase, plain(example, "dim"))
        out.print()
        out.print(table)
    if checks := wording.check_totals(levels):
        table = _table(["check", "episodes", "failed", "share"], numbers=[1, 2, 3])
        for name, checked, wrong, share in checks:
            failed = Text(f"{wrong:,}", "red" if wrong else "dim")
            table.add_row(plain(name), f"{checked:,}", failed, share)
        out.print()
        out.print(table)
    out.print()
    if ungated := wording.ungated_line(levels, result.settings):
        out.print(plain(ungated, "yellow"))
    if own := sum(level.own_refusals for level in levels):
        out.print(f"Left out: {counted(own, 'refusal')} while our own broken sessions held slots.")
    spread = [(result.workers, "worker"), (result.hosts, "host")]
    if seen := [counted(count, noun) for count, noun in spread if count]:
        out.print(f"Episodes ran on {' and '.join(seen)}.")
    for line in wording.capacity_lines(result.searches, result.settings):
        out.print(plain(line, "bold"))
    for breach in result.breaches:
        out.print(plain(f"Not met: {breach}", "bold red"))
    if result.interrupted:
        out.print("Interrupted. These are the figures so far.", style="yellow")
    elif result.passed and result.settings["thresholds"] and not result.searches:
        out.print("All thresholds were met.", style="green")


def _show_levels(levels: Sequence[LevelResult]) -> None:
    load = "rate" if levels[0].rate else "sessions"
    counts = _table([load, "succeeded", "refused", "failed", "success", "steps/s", "own CPU", ""])
    times = _table([load, "connect p95", "reset p95", "step p50", "step p99", "episode p99"])
    series = wording.series_names(levels)
    groups = list(dict.fromkeys(series))
    repeated = any(level.repetition > 1 for level in levels)
    if len(groups) > 1:  # an action is too long for a column
        out.print()
        for number, name in enumerate(groups, 1):
            out.print(plain(f"({number}) {name}"))
    for level, name in sorted(
        zip(levels, series, strict=True), key=lambda row: row[0].rate or row[0].sessions or 0
    ):
        label = f"{level.rate:,g}/s" if level.rate else f"{level.sessions:,}"
        label += f" ({groups.index(name) + 1})" if len(groups) > 1 else ""
        label += f" #{level.repetition}" if repeated else ""
        verdict = "cut" if level.stopped == "interrupted" else "" if level.passed else "fail"
        counts.add_row(
            label,
            f"{level.succeeded:,}",
            Text(f"{level.refused:,}", "yellow" if level.refused else "dim"),
            Text(f"{level.failed:,}", "red" if level.failed else "dim"),
            percent(level.success_rate),
            f"{level.steps_per_second:,.0f}",
            Text(f"{level.generator.cpu:.0%}", "yellow" if level.generator.saturated else ""),
            Text(verdict, "red"),
        )
        shown = level.connect.p95, level.reset.p95, level.step.p50, level.step.p99
        times.add_row(label, *map(duration, (*shown, level.episode.p99)))
    for table in (counts, times):
        out.print()
        out.print(table)


def _table(titles: list[str], numbers: Sequence[int] = range(99)) -> Table:
    """Return an empty table. The columns whose index is in `numbers` are right-aligned."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(titles):
        table.add_column(title, justify="right" if index in numbers else "left", overflow="fold")
    return table
