"""The tallies of a run, which are kept up to date while it goes on."""

import math
from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

from rollout_transports.errors import how_to_set

from ..episodes.episode import Episode
from ..episodes.scoring import FINISHED, error_text, has_failed
from ..pool.context import PoolStats
from .format import Cell, Row


@dataclass(kw_only=True)
class CellResult:
    """One policy on one env. The counts include the episodes that were already stored."""

    id: str
    env: str
    policy: str
    params: dict[str, Any]
    planned: int
    resumed: int = 0
    """How many episodes were already stored."""
    outcomes: Counter[str] = field(default_factory=Counter)
    scored: int = 0
    """How many episodes have a reward."""
    failed: int = 0
    """How many broke off without a reward. `retry_failed` plays these again."""
    errors: dict[str, str] = field(default_factory=dict)
    """The first error of each outcome."""
    stopped: str | None = None
    """Why the cell was given up."""
    _rewards: Fraction = field(default=Fraction(0), repr=False)  # exact, so order cannot matter
    _max_failure_rate: float = field(default=1, repr=False)

    @property
    def finished(self) -> int:
        """How many episodes have ended, in whatever way."""
        return self.outcomes.total()

    @property
    def mean_reward(self) -> float | None:
        """Over the episodes that have a reward, or `None` if none has."""
        return float(self._rewards / self.scored) if self.scored else None

    @property
    def ok(self) -> bool:
        """It was not stopped, some episode was played to its end, and not too many failed."""
        return why_not_ok(self) is None


def new_cell_result(cell: Cell, max_failure_rate: float) -> CellResult:
    return CellResult(
        id=cell.id,
        env=cell.env,
        policy=cell.policy,
        params=cell.params,
        planned=cell.episodes,
        _max_failure_rate=max_failure_rate,
    )


def count_episode(cell: CellResult, episode: Episode | Row) -> None:
    outcome, reward, error = episode.outcome, episode.reward, episode.error
    assert outcome is not None
    cell.outcomes[outcome] += 1
    cell.failed += has_failed(episode)
    if reward is not None and math.isfinite(reward):
        cell.scored += 1
        cell._rewards += Fraction(float(reward))
    if error and outcome != "truncated" and outcome not in cell.errors:
        cell.errors[outcome] = error if isinstance(error, str) else error_text(error)


def why_not_ok(cell: CellResult) -> str | None:
    if cell.stopped:
        return cell.stopped
    if not any(cell.outcomes[outcome] for outcome in FINISHED):
        return "no episode was played to its end"
    if cell.failed > cell._max_failure_rate * cell.finished:
        return (
            f"{cell.failed:,} of {cell.finished:,} episodes failed, which is over the "
            f"{cell._max_failure_rate:.0%} allowed; fix the cause, or raise "
            + how_to_set("max_failure_rate", "max_failure_rate=")
        )
    return None


@dataclass(kw_only=True)
class RunResult:
    """What `run` and `sweep` return: a result for each of the `cells`.

    `seconds` and `stats` are of this call alone. The episodes are in `directory`.
    """

    directory: Path | None
    cells: list[CellResult] = field(default_factory=list)
    seconds: float = 0.0
    stats: PoolStats = field(default_factory=PoolStats)
    error: str | None = None
    """Why no more could be stored."""

    @property
    def ok(self) -> bool:
        """Every episode was stored, and every cell is `ok`."""
        return not self.error and all(cell.ok for cell in self.cells)
