"""The tallies of a run, which are kept up to date while it goes on."""

from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

from ..pool.stats import PoolStats
from .format import Row


@dataclass(kw_only=True)
class CellResult:
    """One policy on one env. The counts include the episodes of earlier sittings."""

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
        return self.outcomes.total()

    @property
    def mean_reward(self) -> float | None:
        return float(self._rewards / self.scored) if self.scored else None

    @property
    def ok(self) -> bool:
        """It was not stopped, some episode was played to its end, and not too many failed."""
        played = self.outcomes["done"] + self.outcomes["truncated"] > 0
        return not self.stopped and played and self.failed <= self._max_failure_rate * self.finished

    def _count(self, row: Row) -> None:
        self.outcomes[row.outcome] += 1
        self.failed += row.failed
        if row.reward is not None:
            self.scored += 1
            self._rewards += Fraction(row.reward)
        if row.error and row.outcome != "truncated":
            self.errors.setdefault(row.outcome, row.error)


@dataclass(kw_only=True)
class RunResult:
    """`seconds` and `stats` are of this sitting alone. The episodes are in `directory`."""

    directory: Path | None
    cells: list[CellResult] = field(default_factory=list)
    seconds: float = 0.0
    stats: PoolStats = field(default_factory=PoolStats)
    error: str | None = None
    """Why no more could be stored."""

    @property
    def ok(self) -> bool:
        return not self.error and all(cell.ok for cell in self.cells)
