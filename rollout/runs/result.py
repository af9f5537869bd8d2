"""The tallies of a run, which are kept up to date while it goes on."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

from rollout_transports.errors import how_to_set

from ..episodes.doubts import Doubt
from ..episodes.episode import Episode
from ..episodes.rules import (
    FINISHED,
    REWARD,
    error_text,
    has_failed,
    is_forfeit,
    is_penalised,
    reaches,
)
from ..episodes.tool_errors import tool_errors
from ..pool.context import PoolStats
from .format import Cell, Row


class MetricMeans:
    def __init__(self, names: Iterable[str] = ()) -> None:
        self.counts: Counter[str] = Counter()
        self._totals = dict.fromkeys(names, Fraction(0))

    def add(self, metrics: Mapping[str, float | None]) -> None:
        for name, value in metrics.items():
            self.counts[name] += value is not None
            self._totals[name] = self._totals.get(name, 0) + Fraction(value or 0)

    def means(self) -> dict[str, float | None]:
        counts = self.counts
        return {k: float(v / counts[k]) if counts[k] else None for k, v in self._totals.items()}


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
    """How many broke off without a reward, or could not be scored. `retry_failed` replays them."""
    forfeited: int = 0
    penalised: int = 0
    tool_errors: int = 0
    """How many tool calls raised or timed out in the tool, as they do if its backend is dead."""
    doubts: list[Doubt] = field(default_factory=list)
    """Reasons to distrust `mean_reward`. They are filled in when the run ends."""
    errors: dict[str, str] = field(default_factory=dict)
    """The first error of each outcome, of the `"unscored"`, of a tool, and of each metric."""
    stopped: str | None = None
    """Why the cell was given up."""
    _rewards: Fraction = field(default=Fraction(0), repr=False)  # exact, so order cannot matter
    _metrics: MetricMeans = field(default_factory=MetricMeans, repr=False, compare=False)
    _successes: int = field(default=0, repr=False)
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
    def metrics(self) -> dict[str, float | None]:
        """The mean of each, over the episodes that have a value."""
        return self._metrics.means()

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
        _metrics=MetricMeans(cell.settings.get("metrics", ())),
        _max_failure_rate=max_failure_rate,
    )


def count_episode(cell: CellResult, episode: Episode | Row) -> None:
    outcome, reward, error = episode.outcome, episode.reward, episode.error
    assert outcome is not None
    cell.outcomes[outcome] += 1
    cell.failed += has_failed(episode)
    cell.forfeited += is_forfeit(episode)
    cell.penalised += is_penalised(episode)
    cell._metrics.add(episode.metrics)
    if broken := tool_errors(episode.steps):
        cell.tool_errors += len(broken)
        cell.errors.setdefault("tool error", broken[0][:2000])
    if reward is not None and math.isfinite(reward):
        cell.scored += 1
        cell._rewards += Fraction(float(reward))
        cell._successes += reaches(reward, 1)
    if error and outcome not in FINISHED and outcome not in cell.errors:
        cell.errors[outcome] = error if isinstance(error, str) else error_text(error)
    for name, why in episode.score_errors.items():
        if name == REWARD or name in episode.metrics:
            cell.errors.setdefault("unscored" if name == REWARD else f"error of {name}", why)


def success_rate(cell: CellResult) -> float | None:
    return cell._successes / cell.scored if cell.scored else None


def metric_counts(cell: CellResult) -> Counter[str]:
    return cell._metrics.counts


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
    notes: list[str] = field(default_factory=list)
    """Such as that a server's slots held the run below its concurrency."""

    @property
    def ok(self) -> bool:
        """Every episode was stored, and every cell is `ok`."""
        return not self.error and all(cell.ok for cell in self.cells)
