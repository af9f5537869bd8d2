"""The tallies of a run, which are kept up to date while it goes on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

from rollout_transports.errors import how_to_set
from rollout_transports.redaction import redacted_text

from ..episodes.doubts import Doubt
from ..episodes.episode import Episode, Job
from ..episodes.figures import MAX_UNKNOWN, Figures, Range, Success
from ..episodes.rules import FINISHED, REWARD, error_text, has_failed, is_forfeit, is_penalised
from ..episodes.tool_errors import tool_errors
from ..pool.context import PoolStats
from ..store.format import Cell, Row
from ..store.rows import to_episode, to_job
from .cell_doubts import CellDoubts, judge_together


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
    distinct_starts: int | None = None
    """How many different first replies its episodes had. It is filled in when the run ends."""
    score: Any = "sum"
    """What makes its rewards, as `run.json` has it."""
    wire: dict[str, str] = field(default_factory=dict)
    """The shape in which the server was read, unless it is openenv's own."""
    max_unknown: float = MAX_UNKNOWN
    """The share of its episodes that may be unknown while it is still `ok`."""
    figures: Figures = field(repr=False, compare=False)
    evidence: CellDoubts = field(repr=False, compare=False)
    _max_failure_rate: float = field(default=1, repr=False)

    @property
    def finished(self) -> int:
        """How many episodes have ended, in whatever way."""
        return self.outcomes.total()

    @property
    def scored(self) -> int:
        """How many episodes are in `mean_reward`."""
        return self.figures.reward.scored

    @property
    def unknown(self) -> int:
        """How many episodes have no score, or that of a second try."""
        return self.figures.reward.unknown

    @property
    def mean_reward(self) -> float | None:
        """Over the episodes that have a score, or `None` if none was paid."""
        return self.figures.reward.value

    @property
    def mean_range(self) -> Range | None:
        """The mean with each unknown or missing episode at the lowest and the highest score."""
        return self.figures.reward.range(missing_in(self))

    @property
    def metrics(self) -> dict[str, float | None]:
        """The mean of each, over the episodes that have a value."""
        return self.figures.metric_means()

    @property
    def own_scores(self) -> dict[str, float]:
        """Where the score is the sum: the mean of each final score that the env gives itself."""
        return self.figures.own_scores()

    @property
    def null_rewards(self) -> int:
        """How many steps paid `null`, in episodes where other steps paid a number."""
        return self.figures.null_rewards

    @property
    def ok(self) -> bool:
        """It was not stopped, some episode was played to its end, and few are unknown."""
        return why_not_ok(self) is None


def new_cell_result(cell: Cell, max_failure_rate: float, max_unknown: float) -> CellResult:
    figures = Figures(cell.settings, Success(), Fraction)
    return CellResult(
        id=cell.id,
        env=cell.env,
        policy=cell.policy,
        params=cell.params,
        planned=cell.episodes,
        score=cell.settings.get("score", "sum"),
        wire=cell.wire,
        figures=figures,
        evidence=CellDoubts(cell, figures),
        _max_failure_rate=max_failure_rate,
        max_unknown=max_unknown,
    )


def count_row(cell: CellResult, row: Row) -> None:
    count_played(cell, to_job(row), to_episode(row, with_turns=False))


def count_played(cell: CellResult, job: Job, episode: Episode) -> None:
    outcome, error = episode.outcome, episode.error
    assert outcome is not None
    cell.outcomes[outcome] += 1
    cell.failed += has_failed(episode)
    cell.forfeited += is_forfeit(episode)
    cell.penalised += is_penalised(episode)
    cell.figures.add(episode)
    cell.evidence.observe(job, episode)
    if broken := tool_errors(episode.steps):
        cell.tool_errors += len(broken)
        if "tool error" not in cell.errors:
            cell.errors["tool error"] = redacted_text(broken[0][:4000])[:2000]
    if error and outcome not in FINISHED and outcome not in cell.errors:
        cell.errors[outcome] = error_text(error)
    for name, why in episode.score_errors.items():
        if name == REWARD or name in episode.metrics:
            cell.errors.setdefault("unscored" if name == REWARD else f"error of {name}", why)


def settle(cells: Sequence[CellResult]) -> None:
    """Fill in what can be told only once all the cells have ended."""
    found = judge_together([cell.evidence for cell in cells])
    for cell, doubts in zip(cells, found, strict=True):
        cell.doubts, cell.distinct_starts = doubts, cell.evidence.replies.distinct_starts


def missing_in(cell: CellResult) -> int:
    """How many of its episodes are still to be played."""
    return max(cell.planned - cell.finished, 0)


def why_not_ok(cell: CellResult) -> str | None:
    if cell.stopped:
        return cell.stopped
    if reason := cell.figures.why_not_ok(cell.max_unknown):
        return reason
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
