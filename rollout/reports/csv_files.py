"""A report as CSV."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..episodes.figures import Success
from ..pages.files import write_csv
from ..runs.cell_figures import success_in
from ..store.format import Row
from ..store.reader import read_rows
from ..store.rows import to_episode
from .cell_statistics import result_of
from .results import CellScore, Scores
from .wording import compact, metric_names

_UNSCORED = ("lost", "timeout", "env_error", "policy_error", "unrewarded")
_TOKENS = ("prompt", "completion", "cached", "reasoning")
_COUNTS = {
    "usage": _TOKENS[2:],  # the first two have columns of their own
    "judge_usage": _TOKENS,
    "requests": ("sent", "retried", "rate_limited"),
    "timing": ("model", "env", "scoring", "waiting"),
}


def rows_by_cell(report: Scores) -> Iterator[tuple[int, Row]]:
    """Read every row again, and yield it with the index of its cell in `report.cells`."""
    places = {(cell.directory, cell.id): place for place, cell in enumerate(report.cells)}
    for directory in dict.fromkeys(cell.directory for cell in report.cells):
        for row in read_rows(directory):
            if (place := places.get((directory, row.cell))) is not None:
                yield place, row


def write_scores(path: Path, report: Scores) -> None:
    ks = sorted({k for cell in report.cells for k in cell.pass_at})
    metrics = metric_names(report.cells)
    lines = [_score_line(cell, ks, metrics) for cell in [*report.cells, *report.parts]]
    write_csv(path, list(lines[0]) if lines else [], (line.values() for line in lines))


def _score_line(cell: CellScore, ks: list[int], metrics: list[str]) -> dict[str, Any]:
    line: dict[str, Any] = {}
    for name, value in vars(cell).items():
        if name in ("interval", "mean_range", "success_range"):
            line[f"{name}_low"], line[f"{name}_high"] = value or (None, None)
        elif name == "unscored":
            line |= {cause: value.get(cause, 0) for cause in _UNSCORED}
        elif name == "pass_at":
            line |= {f"pass@{k}": value.get(k) for k in ks}
        elif name == "metrics":
            line["unscored"] = cell.unscored.get("unscored", 0)
            line |= {f"metrics.{each}": value.get(each) for each in metrics}
        elif name in _COUNTS:
            line |= {f"{name}.{each}": (value or {}).get(each) for each in _COUNTS[name]}
        elif name == "doubts":
            line[name] = " ".join(doubt.kind for doubt in value)
        elif name == "players":
            line[name] = compact(list(map(asdict, value))) if value else None
        elif name != "outcomes":
            line[name] = compact(value) if isinstance(value, dict) else value
    return line


def write_episodes(path: Path, report: Scores) -> None:
    header = (
        "directory env policy params task_index task sample outcome result reward steps attempts "
        "seconds prompt_tokens completion_tokens error meta"
    )
    metrics, success = metric_names(report.cells), Success(report.success_at, report.success)
    counts = [(name, each) for name, parts in _COUNTS.items() for each in parts]

    def line(cell: CellScore, row: Row) -> tuple[object, ...]:
        tokens = (row.tokens.prompt, row.tokens.completion) if row.tokens else (None, None)
        episode = to_episode(row, with_turns=False)
        return (
            *(cell.directory, cell.env, cell.policy, compact(cell.params)),
            *(row.task_index, compact(row.task), row.sample),
            *(row.outcome, result_of(row, success_in(cell.score, success)), row.reward),
            *(len(row.steps), row.attempts, row.seconds, *tokens, row.error),
            compact(row.meta) if row.meta else None,
            *(row.metrics.get(name) for name in metrics),
            row.cost,
            *(getattr(episode, name).get(each) for name, each in counts),
            *(episode.weight, *(row.branched_from or (None, None))),
            *(compact(each) if each else None for each in (row.rewards, row.seats)),
        )

    lines = (line(report.cells[place], row) for place, row in rows_by_cell(report))
    more = [*(f"metrics.{name}" for name in metrics), "cost", *map(".".join, counts)]
    more += ["weight", "branched_from", "shared_steps", "rewards", "seats"]
    write_csv(path, [*header.split(), *more], lines)
