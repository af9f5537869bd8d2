"""What a report holds."""

from dataclasses import dataclass, field
from typing import Any

from ..episodes.doubts import Doubt
from ..runs.player_scores import PlayerScore


@dataclass(frozen=True, kw_only=True)
class CellScore:
    """The scores of one policy on one env. A figure is `None` if nothing was scored to give it.

    `directory` and `id` locate the cell, and `params` is its point in a sweep's grid. `episodes`
    counts those that are stored, and `outcomes` splits them. `scored` of them, on `tasks` tasks,
    are in `mean`, whose `stderr` and 95% `interval` are clustered by task. `pass_at` maps k to
    pass@k. Steps and seconds are per scored episode, and tokens are totals. In every mean, a leaf
    of a tree counts by its weight.
    """

    directory: str
    id: str
    env: str
    policy: str
    params: dict[str, Any]
    label: str
    """A name that tells this cell from the env's others."""
    episodes: int
    owed: int
    """The number of planned episodes that are still missing."""
    scored: int
    unscored: dict[str, int]
    """The episodes that are not in `mean`, by cause."""
    outcomes: dict[str, int]
    forfeited: int
    restarted: int
    """The number of episodes that were lost and started again."""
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
    metrics: dict[str, float | None] = field(default_factory=dict)
    """The mean of each metric, over the episodes that have a value for it."""
    doubts: list[Doubt] = field(default_factory=list)
    """Reasons to distrust `mean`."""
    part: str | None = None
    """In a report's `parts`, the value of the `by` column."""
    tool_errors: int = 0
    """Tool calls that raised or timed out in the tool, in all its episodes."""
    mean_range: tuple[float, float] | None = None
    """The mean with each unknown or missing episode at the lowest and the highest score."""
    success_range: tuple[float, float] | None = None
    metric_ranges: dict[str, tuple[float, float] | None] = field(default_factory=dict)
    unknown: int = 0
    """The number of episodes that have no score, or only that of a second try."""
    ok: bool = True
    problem: str | None = None
    """Why the cell is not `ok`, and how to fix that."""
    ranked: bool = True
    """False if the cell has no mean, or has only forfeits."""
    own_scores: dict[str, float] = field(default_factory=dict)
    """The mean of each final score that the env itself reports, if the score is the sum."""
    null_rewards: int = 0
    """This and the fields below are as in `CellResult`."""
    distinct_starts: int | None = None
    score: Any = "sum"
    wire: dict[str, str] = field(default_factory=dict)
    cost: float | None = None
    usage: dict[str, int] | None = None
    judge_usage: dict[str, int] | None = None
    requests: dict[str, int] | None = None
    timing: dict[str, float] | None = field(default=None, compare=False)
    limited_by: str | None = field(default=None, compare=False)
    known_cost: float | None = None
    """The dollars of those episodes whose cost is known, if any is."""
    unpriced: int = 0
    """The number of episodes whose cost is unknown, although they may have had one."""
    players: list[PlayerScore] = field(default_factory=list)
    """Under `Players`, each player's results in all its seats, and then in each."""
    player: str | None = None
    """Under `Players`, whose reward the other figures are of."""


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """A paired comparison of the cells labelled `a` and `b`, on the `tasks` that both scored on.

    `difference` is the mean of `a` minus `b`, with its `stderr`, 95% `interval` and `p_value`.
    `wins`, `ties` and `losses` count tasks, from `a`'s side.
    """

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
    """The p-value with Holm's adjustment for the other comparisons on this env."""
    better: str | None
    """The label of the better one, or `None` if the data cannot tell."""
    withheld: str | None = None
    """Why no verdict is given, if a doubt prevents one."""


@dataclass(frozen=True)
class Point:
    """The `mean` reward of the `episodes` from the `first` version or group to the `last`."""

    first: int
    last: int
    episodes: int
    mean: float
    weight: float = field(default=0.0, compare=False)
    """How many episodes they stand for, which differs from their number only in trees."""


@dataclass(frozen=True, kw_only=True)
class Curve:
    """The mean reward over the course of a training job, on one env."""

    directory: str
    env: str
    over: str
    """`"policy version"`, or `"group"` if the episodes name none."""
    points: list[Point]
    metric: str | None = None
    """The metric that is drawn in place of rewards that only compare a group's episodes."""


@dataclass(frozen=True, kw_only=True)
class Scores:
    """A report's figures, from which the page and the CSV files are written."""

    cells: list[CellScore]
    comparisons: list[Comparison]
    notes: list[str]
    success_at: float
    success: str | None = None
    by: str | None = None
    parts: list[CellScore] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)
    cost: float | None = None
    """The dollars that all the stored episodes cost, or `None` if any part of that is unknown."""
