"""The results of a run or a sweep, which are kept up to date while it goes on."""

from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

from rollout_transports.errors import how_to_set

from ..episodes.doubts import Doubt
from ..episodes.figures import Range, Success
from ..episodes.tally import total_cost
from ..pool.context import PoolStats
from ..store.format import Cell
from .cell_figures import CellFigures
from .gate import Gate
from .player_scores import PlayerScore


@dataclass(kw_only=True)
class CellResult:
    """The result of one policy on one env. The counts include episodes that were already stored."""

    id: str
    """The cell's name in the run directory. A run's only cell is `"run"`."""
    env: str
    policy: str
    params: dict[str, Any]
    """The cell's point in a sweep's grid."""
    planned: int
    """The number of episodes that the cell is to have."""
    outcomes: Counter[str]
    """The number of episodes with each outcome."""
    errors: dict[str, str]
    """The first error of each outcome, of the `"unscored"`, of a tool, and of each metric."""
    score: Any
    """The rule or the function that gives the rewards, as `run.json` names it."""
    max_unknown: float
    """The share of the episodes that may be unknown while the cell is still `ok`."""
    resumed: int = 0
    """The number of episodes that were already stored."""
    continued: int = 0
    """The number of half-played or failed episodes that went on from their stored steps."""
    restarted: int = 0
    """The number that had stored steps, but had to start again."""
    stopped: str | None = None
    """Why the cell was given up, if it was."""
    figures: CellFigures = field(repr=False, compare=False)
    _max_failure_rate: float = field(repr=False)

    @property
    def finished(self) -> int:
        """The number of episodes that have ended, in whatever way."""
        return self.figures.episodes

    @property
    def failed(self) -> int:
        """The number that broke off or could not be scored. `retry_failed` goes on with them."""
        return self.figures.failed

    @property
    def forfeited(self) -> int:
        """The number that ended because the policy gave no valid action."""
        return self.figures.forfeited

    @property
    def penalised(self) -> int:
        """The number that failed in the env, and were scored with the `penalty`."""
        return self.figures.penalised

    @property
    def tool_errors(self) -> int:
        """The number of tool calls that raised or timed out in the tool."""
        return self.figures.tool_errors

    @property
    def scored(self) -> int:
        """The number of episodes in `mean_reward`."""
        return self.figures.reward.scored

    @property
    def unknown(self) -> int:
        """The number of episodes that have no score, or only that of a second try."""
        return self.figures.reward.unknown

    @property
    def mean_reward(self) -> float | None:
        """The mean over the episodes that have a score, or `None` if none got a reward."""
        return self.figures.reward.value

    @property
    def mean_range(self) -> Range | None:
        """The mean with each unknown or missing episode at the lowest and the highest score."""
        return self.figures.reward.range(self.figures.missing)

    @property
    def metrics(self) -> dict[str, float | None]:
        """The mean of each metric, over the episodes that have a value for it."""
        return self.figures.metric_means()

    @property
    def players(self) -> list[PlayerScore]:
        """Under `Players`, each player's results in all its seats, and then in each."""
        return self.figures.player_scores()

    @property
    def own_scores(self) -> dict[str, float]:
        """The mean of each final score that the env itself reports, if the score is the sum."""
        return self.figures.own_scores()

    @property
    def null_rewards(self) -> int:
        """The number of steps that paid `null`, in episodes where other steps paid a number."""
        return self.figures.null_rewards

    @property
    def doubts(self) -> list[Doubt]:
        """The reasons to distrust `mean_reward`. They are found when the run ends."""
        return self.figures.doubts

    @property
    def distinct_starts(self) -> int | None:
        """The number of different first replies, or `None` if that is not known."""
        return self.figures.finder.replies.distinct_starts

    @property
    def wire(self) -> dict[str, str]:
        """The format in which the server's replies were read. It is empty for OpenEnv's own."""
        return self.figures.cell.wire

    @property
    def cost(self) -> float | None:
        """The dollars that these episodes and their judges cost, unless any part is unknown."""
        return self.figures.cost

    @property
    def known_cost(self) -> float | None:
        """The dollars of those episodes whose cost is known, if any is."""
        return self.figures.known_cost

    @property
    def unpriced(self) -> int:
        """The number of episodes whose cost is unknown, although they may have had one."""
        return self.figures.unpriced

    @property
    def usage(self) -> dict[str, int] | None:
        """The model's tokens, as in `Episode.usage`. This and the next three are totals."""
        return dict(self.figures.usage) or None

    @property
    def judge_usage(self) -> dict[str, int] | None:
        """The judges' tokens, or `None` if there are none or they are not known."""
        return self.figures.total("judge_usage")

    @property
    def requests(self) -> dict[str, int] | None:
        """How many requests to the model were `sent`, `retried` and `rate_limited`, or `None`."""
        return self.figures.total("requests")

    @property
    def timing(self) -> dict[str, float] | None:
        """The seconds spent in the `model`, the `env`, `scoring` and `waiting`, or `None`."""
        return self.figures.total("timing")

    @property
    def limited_by(self) -> str | None:
        """What limited the speed when it was last played, and what to change."""
        return self.figures.cell.limited_by

    @property
    def problem(self) -> str | None:
        """Why the cell is not `ok` and how to fix that, or `None`."""
        if reason := self.stopped or self.figures.why_not_ok(self.max_unknown):
            return reason
        if not self.figures.completed:
            return "no episode was played to its end"
        if self.failed > self._max_failure_rate * self.finished:
            return (
                f"{self.failed:,} of {self.finished:,} episodes failed, which is over the "
                f"{self._max_failure_rate:.0%} allowed; fix the cause, or raise "
                + how_to_set("max_failure_rate", "max_failure_rate=")
            )
        return None

    @property
    def ok(self) -> bool:
        """Whether the cell was not stopped, finished some episode, and has few unknown ones."""
        return self.problem is None


def new_cell_result(cell: Cell, max_failure_rate: float, max_unknown: float) -> CellResult:
    """Return the result of a cell that has no episodes yet."""
    figures = CellFigures(cell, Success(), Fraction)
    return CellResult(
        id=cell.id,
        env=cell.env,
        policy=cell.policy,
        params=cell.params,
        planned=cell.episodes,
        outcomes=figures.outcomes,
        errors=figures.errors,
        score=cell.settings.get("score", "sum"),
        max_unknown=max_unknown,
        figures=figures,
        _max_failure_rate=max_failure_rate,
    )


@dataclass(kw_only=True)
class RunResult:
    """What `run` and `sweep` return: a result for each of the `cells`.

    `seconds` and the pools' `stats` cover only this call. The episodes are stored in `directory`.
    """

    directory: Path | None
    cells: list[CellResult] = field(default_factory=list)
    seconds: float = 0.0
    stats: PoolStats = field(default_factory=PoolStats)
    error: str | None = None
    """Why the run could not store any more episodes, if it could not."""
    notes: list[str] = field(default_factory=list)
    """Remarks on the run, such as that a server's slots limited its concurrency."""
    gate: Gate = field(repr=False, compare=False)
    spent: float | None = None
    """The dollars that count towards `max_cost`, or `None` if there are none.

    They include episodes that were dropped or replaced, and leave out what has no price.
    """

    @property
    def cost(self) -> float | None:
        """The dollars that the cells' episodes cost, or `None` if any part of that is unknown."""
        return total_cost([cell.figures for cell in self.cells])

    @property
    def breaches(self) -> list[str]:
        """A message for each of the `thresholds` that is missed, and with `strict` each doubt."""
        return self.gate.breaches({cell.id: cell.figures for cell in self.cells})

    @property
    def ok(self) -> bool:
        """Whether every episode was stored, every cell is `ok`, and there are no `breaches`."""
        return not self.error and all(cell.ok for cell in self.cells) and not self.breaches
