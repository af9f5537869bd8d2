"""`rollout run`."""

import sys
from contextlib import redirect_stdout
from typing import Any

import anyio
import click
from rich.table import Table

from rollout_transports.errors import UsageError

from ..episodes.backend import Cluster
from ..episodes.figures import Mean
from ..episodes.rules import DEFAULT_MAX_STEPS, MAX_FAILURE_RATE, reaches
from ..episodes.scoring import SCORE_TIMEOUT
from ..pool.env_settings import EnvSettings
from ..reports import wording as say
from ..runs.driver import Driver
from ..runs.planning import plan_run, stored_at
from ..runs.preview import preview
from ..runs.result import CellResult, RunResult
from ..runs.sweep_file import DEFAULT_CONCURRENCY, Playing, parse_table
from ..tasks.task_set import DEFAULT_EPISODES
from .flags import COUNT, SHARE, option, parameters_of
from .gate import Gate, gate_options, max_unknown_option
from .grouped_help import flag_of, grouped
from .model import model_options, show_request
from .options import (
    env_options,
    env_parameters,
    json_option,
    ray_options,
    score_options,
    storage_options,
)
from .progress import run_in_terminal
from .summary import Ending, call_json, cell_json, steps_per_second
from .terminal import out, plain, show_json

_GROUPS = {
    "Common options": [
        *("policy", "model", "base-url", "episodes", "tasks", "samples", "concurrency"),
        *("score", "out", "json", "help"),
    ],
    "Tasks and episodes": [
        *("split", "first-seed", "reset", "meta", "same-start", "max-steps", "policy-timeout"),
    ],
    "Scores and gates": [
        *("metric", "missing-reward", "penalty", "max-failure-rate", "strict", "threshold"),
        *("forfeit-reward", "score-timeout", "max-unknown"),
    ],
    "The run directory": ["name", "retry-failed", "retry-episodes", "moved", "accept-changes"],
    "The model": ["show-prompt", *map(flag_of, parameters_of(model_options))],
    "Reaching the env": list(map(flag_of, env_parameters(pooled=False))),
}


@click.command("run", cls=grouped(_GROUPS, "Recovery and scale"))
@option("--policy MODULE:FUNCTION", "Or random, or a builtin env's: best.")
@option(
    "--tasks FILE",
    "Reset arguments: JSON Lines, JSON, CSV, TSV, Parquet, or hf:OWNER/NAME[:CONFIG][@SPLIT].",
)
@option("--split NAME", "Take the tasks from the server's Task API.")
@option(
    "--episodes N",
    f"Seeds 0..N-1, or the first N tasks.  [default: {DEFAULT_EPISODES} seeds, or all tasks]",
)
@option("--first-seed N", "Count the seeds from here.", type=int)
@option("--reset JSON", "Reset arguments to add to every task.")
@option("--samples K", "Episodes of each task.", type=COUNT, default=1)
@option("--same-start", "Make a task's samples forks of one reset.")
@option(
    "--concurrency C",
    f"Sessions at once.  [default: {DEFAULT_CONCURRENCY}]",
    type=COUNT,
    default=DEFAULT_CONCURRENCY,
)
@option(
    "--max-steps N",
    f"Truncate an episode here. Without it, one of {DEFAULT_MAX_STEPS:,} steps has no score.",
)
@score_options
@option(
    "--score-timeout S",
    f"Leave an episode unscored if a scorer takes longer.  [default: {SCORE_TIMEOUT:g}]",
    default=SCORE_TIMEOUT,
)
@option("--meta COLUMN", "Keep it from the env. Repeatable.", multiple=True)
@option("--penalty R", "The reward if a step fails in the env.")
@option("--policy-timeout S", "Fail an episode whose action takes longer.")
@option(
    "--max-failure-rate SHARE",
    f"Stop if more of the last 50 episodes fail.  [default: {MAX_FAILURE_RATE}]",
    default=MAX_FAILURE_RATE,
)
@gate_options
@max_unknown_option()
@storage_options
@json_option
@option("--chaos RATE", "Cut this share of requests.", type=SHARE, default=0.0)
@option("--name TEXT", "What reports call the env.  [default: its address]")
@model_options
@option("--show-prompt", "Print the model's first request, and stop.")
@ray_options
@env_options(default="builtin:guess", pooled=True)
def command(
    env: EnvSettings,
    *,
    storage: dict[str, Any],
    gate: Gate,
    max_unknown: float,
    meta: tuple[str, ...],
    as_json: bool,
    name: str | None,
    max_failure_rate: float,
    reset: dict[str, Any] | None,
    ray: Cluster | None,
    policy: str | None,
    model: dict[str, Any],
    show_prompt: bool,
    **settings: Any,
) -> None:
    """Play episodes of one policy on ENV, and print their mean score.

    ENV is a folder such as ./my_env, a URL, or a Space as owner/name. It is builtin:guess unless
    given, and several are replicas of one env.
    """
    if storage["out"] is None and (storage["retry_failed"] or storage["retry_episodes"]):
        flag = "--retry-failed" if storage["retry_failed"] else "--retry-episodes"
        raise UsageError(f"{flag} needs the run's directory; add --out DIR")
    table = model if policy is None else {"policy": policy, **model}
    settings |= {"reset": reset or {}, "meta": list(meta)}
    playing = parse_table(Playing, settings)
    gate.require_known(playing.metrics)
    with redirect_stdout(sys.stderr):  # a function's module may print as it loads
        spec = plan_run(playing, env, table, name, max_failure_rate, max_unknown)
    if show_prompt:
        return (show_json if as_json else show_request)(anyio.run(preview, spec))

    def show(ending: Ending) -> None:
        [cell] = ending.result.cells
        if as_json:
            show_json(cell_json(cell) | call_json(ending))
        elif cell.finished:
            out.print(_table(ending.result))

    run_in_terminal(Driver(stored_at(spec, **storage), ray), gate, show)


def _mean(mean: Mean, cell: CellResult) -> str:
    """The range comes first if too many episodes are unknown."""
    value, span, unknown = mean.value, mean.range(), mean.unknown
    if value is None or span is None:
        return "not known" if unknown else "none given"
    if not unknown:
        return f"{value:.4g}"
    between, count = f"{span[0]:.4g} to {span[1]:.4g}", f"{unknown:,} of {cell.finished:,} unknown"
    if reaches(cell.max_unknown * cell.finished, unknown):
        return f"{value:.4g} ({between}, with {count})"
    return f"{between} ({count})"


def _table(result: RunResult) -> Table:
    [cell], stats = result.cells, result.stats
    episodes = f"{cell.finished:,}" + f" of {cell.planned:,}" * (cell.finished != cell.planned)
    rows = {
        "env": cell.env,
        "policy": cell.policy,
        "episodes": episodes + f" ({cell.resumed:,} from before)" * bool(cell.resumed),
        "outcomes": ", ".join(f"{count:,} {name}" for name, count in cell.outcomes.most_common()),
        "distinct starts": say.starts(cell),
        "score": say.rule(cell.score),
        "mean reward": _mean(cell.figures.reward, cell),
        **say.facts(cell),
    }
    rows |= {f"doubt: {doubt.kind}": doubt.message for doubt in cell.doubts}
    rows |= {f"mean {name}": _mean(mean, cell) for name, mean in cell.figures.metrics.items()}
    if cell.forfeited:
        rows["forfeits"] = f"{cell.forfeited:,}"
    if cell.tool_errors:
        rows["tool errors"] = f"{cell.tool_errors:,}"
    if cell.finished > cell.resumed:
        restarted = max(stats.lost - (cell.outcomes["lost"]), 0)
        rows |= {
            "steps per second": (
                f"{steps_per_second(result):,.1f} ({stats.steps:,} in {result.seconds:,.1f} s)"
            ),
            "reconnects": f"{stats.reconnects:,}",
            **({"reattaches": f"{stats.reattaches:,}"} if stats.reattaches else {}),
            "replays": f"{stats.replays:,}",
            "lost": f"{cell.outcomes['lost']:,}"
            + f" (and {restarted:,} attempts that were started again)" * bool(restarted),
        }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in rows.items():
        table.add_row(plain(name), plain(value), style="yellow" * name.startswith("doubt:"))
    return table
