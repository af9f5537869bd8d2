"""`rollout run`."""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

import anyio
import click
from rich.table import Table

from ..episodes.backend import Cluster
from ..episodes.figures import Mean
from ..episodes.rules import reaches
from ..options import (
    GateOptions,
    ModelOptions,
    PolicyOptions,
    RunOptions,
    StorageOptions,
    TaskOptions,
)
from ..pool.env_settings import EnvSettings
from ..reports import wording as say
from ..runs.api import DEFAULT_ENV, preview
from ..runs.driver import Driver
from ..runs.planning import plan_run
from ..runs.result import CellResult, RunResult
from .flags import Command, flags_of, option
from .options import env_options, gate_options, json_option, ray_options, storage_options
from .progress import cell_json, half_played, job_json, run_in_terminal, steps_per_second
from .report_tables import players_table
from .terminal import out, plain, show_json

_COMMON = [
    *("policy", "model", "base-url", "harness", "episodes", "tasks", "samples", "concurrency"),
    *("max-steps", "score", "threshold", "out", "json"),
]


@click.command("run", cls=Command, common=_COMMON)
@flags_of(PolicyOptions, "policy", "The policy")
@flags_of(TaskOptions, "tasks", "Tasks")
@flags_of(RunOptions, "playing", "Playing and scoring", without=TaskOptions.model_fields)
@gate_options
@storage_options
@flags_of(ModelOptions, "model", "The model")
@env_options(default=DEFAULT_ENV, pooled=True)
@option("--name TEXT", "What reports call the env. By default its address.")
@option("--show-prompt", "Print the model's first request, and stop.")
@json_option
@ray_options
def command(
    env: EnvSettings,
    *,
    policy: dict[str, Any],
    tasks: dict[str, Any],
    playing: dict[str, Any],
    gate: dict[str, Any],
    storage: dict[str, Any],
    model: dict[str, Any],
    name: str | None,
    show_prompt: bool,
    as_json: bool,
    ray: Cluster | None,
) -> None:
    """Play episodes of one policy on ENV, and print their mean score.

    ENV is a folder such as ./my_env, a URL, a Space as owner/name, or a Gymnasium env as gym:ID.
    It is builtin:guess unless given, and several are replicas of one env.
    """
    options = RunOptions(**tasks, **playing), GateOptions(**gate), StorageOptions(**storage)
    with redirect_stdout(sys.stderr):  # a function's module may print as it loads
        spec = plan_run(env, policy | model, name, *options)
    if show_prompt:
        return (show_json if as_json else _show_request)(anyio.run(preview, spec))

    def show(result: RunResult, interrupted: bool) -> None:
        [cell] = result.cells
        if as_json:
            show_json(cell_json(cell) | job_json(result, interrupted))
        elif cell.finished:
            out.print(_summary_table(result))
            if cell.players:
                out.print("", players_table(cell.players), sep="")

    run_in_terminal(Driver(spec, ray), show)


def _show_request(request: dict[str, Any]) -> None:
    rest = dict(request)
    parts = [(each["role"], each["content"]) for each in rest.pop("messages", ())]
    if "text" in rest:
        parts.append((f"{len(rest.pop('prompt')):,} tokens", rest.pop("text")))
    if rest:
        parts.append(("the rest of the request", json.dumps(rest, indent=2, ensure_ascii=False)))
    for title, content in parts:
        out.print(plain(f"[{title}]", "bold"))
        for part in [{"text": content}] if isinstance(content, str) else content:
            out.print(plain(part.get("text", "(an image)")), soft_wrap=True)
        out.print()


def _mean(mean: Mean, cell: CellResult) -> str:
    """Word a mean, with its range in front if too many episodes are unknown."""
    value, span, unknown = mean.value, mean.range(), mean.unknown
    if value is None or span is None:
        return "not known" if unknown else "none given"
    if not unknown:
        return f"{value:.4g}"
    between, count = f"{span[0]:.4g} to {span[1]:.4g}", f"{unknown:,} of {cell.finished:,} unknown"
    if reaches(cell.max_unknown * cell.finished, unknown):
        return f"{value:.4g} ({between}, with {count})"
    return f"{between} ({count})"


def _summary_table(result: RunResult) -> Table:
    [cell], stats = result.cells, result.stats
    episodes = f"{cell.finished:,}" + f" of {cell.planned:,}" * (cell.finished != cell.planned)
    rows = {
        "env": cell.env,
        "policy": cell.policy,
        "episodes": episodes + f" ({cell.resumed:,} from before)" * bool(cell.resumed),
        **({"half-played": went} if (went := half_played([cell])) else {}),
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
    rows |= say.use(cell)
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in rows.items():
        table.add_row(plain(name), plain(value), style="yellow" * name.startswith("doubt:"))
    return table
