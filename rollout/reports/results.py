"""What a report holds."""

from dataclasses import dataclass, field
from typing import Any

from ..episodes.doubts import Doubt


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
    """The episodes that are not in `mean`, by cause."""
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
    metrics: dict[str, float | None] = field(default_factory=dict)
    """The mean of each, over the episodes that have a value."""
    doubts: list[Doubt] = field(default_factory=list)
    """Reasons to distrust `mean`."""
    part: str | None = None
    """In a report's `parts`, the value of the column that it is `by`."""
    tool_errors: int = 0
    """Tool calls that raised or timed out in the tool, in all its episodes."""
    mean_range: tuple[float, float] | None = None
    """The mean with each unknown or missing episode at the lowest and the highest score."""
    success_range: tuple[float, float] | None = None
    metric_ranges: dict[str, tuple[float, float] | None] = field(default_factory=dict)
    unknown: int = 0
    """How many episodes have no score, or that of a second try."""
    ok: bool = True
    problem: str | None = None
    """Why it is not `ok`, and what mends that."""
    ranked: bool = True
    """False if it has no mean, or forfeits alone."""
    own_scores: dict[str, float] = field(default_factory=dict)
    """Where the score is the sum: the mean of each final score that the env gives itself."""
    null_rewards: int = 0
    distinct_starts: int | None = None
    score: Any = "sum"
    wire: dict[str, str] = field(default_factory=dict)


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
    withheld: str | None = None
    """The doubt that stands in the way of a verdict."""


@dataclass(frozen=True)
class Point:
    """The `mean` reward of the `episodes` from the `first` version or group to the `last`."""

    first: int
    last: int
    episodes: int
    mean: float


@dataclass(frozen=True, kw_only=True)
class Curve:
    """How the reward went on one env of a training job."""

    directory: str
    env: str
    over: str
    """`"policy version"`, or `"group"` if the episodes name none."""
    points: list[Point]


@dataclass(frozen=True, kw_only=True)
class Scores:
    """A report's figures, from which the page and the sheets are written."""

    cells: list[CellScore]
    comparisons: list[Comparison]
    notes: list[str]
    success_at: float
    success: str | None = None
    by: str | None = None
    parts: list[CellScore] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)
