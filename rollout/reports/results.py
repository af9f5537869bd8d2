"""What a report holds."""

from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from rollout_transports.errors import UsageError

from ..runs.format import EPISODES, MANIFEST, RETRIED
from .tally import CellTally


@dataclass(frozen=True, kw_only=True)
class CellScore:
    """One policy on one env. A figure is `None` when nothing was scored that could give it."""

    directory: str
    id: str
    env: str
    policy: str
    params: dict[str, Any]
    label: str
    """Tells it from the env's other cells."""
    episodes: int
    owed: int
    scored: int
    unscored: dict[str, int]
    """The episodes that have no reward, by cause. They are in none of the figures but tokens."""
    outcomes: dict[str, int]
    forfeited: int
    restarted: int
    tasks: int
    mean: float | None
    stderr: float | None
    interval: tuple[float, float] | None
    success_rate: float | None
    pass_at: dict[int, float]
    mean_steps: float | None
    seconds_p50: float | None
    seconds_p95: float | None
    prompt_tokens: int | None
    completion_tokens: int | None


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The mean of `a` minus `b` over the tasks on which both were scored."""

    env: str
    a: str
    b: str
    tasks: int
    difference: float
    stderr: float | None
    interval: tuple[float, float] | None
    wins: int
    ties: int
    losses: int
    p_value: float
    adjusted_p_value: float
    """Allows for the other comparisons on this env."""
    better: str | None
    """The label of the better one, or `None` if the data cannot tell."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """`cells` are grouped by env, best first. `notes` say what a reader must not miss."""

    cells: list[CellScore]
    comparisons: list[Comparison]
    notes: list[str]
    success_at: float
    _tallies: list[CellTally] = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """What `rollout report --json` prints."""
        return {
            "success_at": self.success_at,
            "cells": [asdict(cell) for cell in self.cells],
            "comparisons": [asdict(pair) for pair in self.comparisons],
            "notes": list(self.notes),
        }

    def write_html(self, path: str | PathLike[str]) -> None:
        """One page that works offline. The directories are read again, for the transcripts."""
        from .page import write_report

        write_report(_output(path), self)

    def write_csv(self, path: str | PathLike[str]) -> None:
        """One line for each cell."""
        from .sheets import write_scores

        write_scores(_output(path), self)

    def write_episodes_csv(self, path: str | PathLike[str]) -> None:
        """One line for each episode."""
        from .sheets import write_episodes

        write_episodes(_output(path), self)


def _output(given: str | PathLike[str]) -> Path:
    path = Path(given)
    if path.resolve().name in (MANIFEST, EPISODES, RETRIED):
        raise UsageError(f"{path} is the name of a run's own data; write to another file")
    if path.is_dir():
        raise UsageError(f"{path} is a directory; give a file's name")
    return path
