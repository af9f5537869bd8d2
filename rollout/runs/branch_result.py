"""What `branch` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..store.curves import BranchPoint, Verdict


@dataclass(kw_only=True)
class BranchResult:
    """The chance of success of `policy` from one step of a stored episode, or from every step.

    The episode is the one with this `cell`, `task_index` and `sample`, and it has `steps` steps.
    """

    cell: str
    task_index: int
    sample: int
    steps: int
    policy: str
    success: str
    """What counted as a success, in words."""
    points: list[BranchPoint] = field(default_factory=list)
    """The figures for each number of steps that were kept, in order."""
    verdict: Verdict | None = None
    """What the curve shows. It is `None` if one step was named, or if play was stopped."""
    lost_at: int | None = None
    """The step that lost the episode, counted from 1. `step=lost_at - 1` goes on from before it."""
    suspects: dict[int, float] = field(default_factory=dict)
    """The probability of each step that it did the most harm, where that is 5% or more."""
    drops: list[int] = field(default_factory=list)
    """The steps at which the chance clearly dropped, even if it rose again."""
    finding: str = ""
    """The verdict, or the chance from the one step, as a sentence."""
    same_hidden_state: bool | None = None
    """Whether the replays had the stored episode's hidden state. `None` if that is not known."""
    notes: list[str] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)
    """The first error of each kind among the new episodes."""
    problem: str | None = None
    """Why play was stopped, or why too many episodes are unknown."""
    usage: dict[str, int] = field(default_factory=dict)
    """The tokens of the new episodes."""
    cost: float | None = None
    stored_in: Path | None = None
    """The file that the curve was added to."""

    @property
    def ok(self) -> bool:
        """Whether all the episodes were played, and few enough of them are unknown."""
        return self.problem is None

    @property
    def episodes(self) -> int:
        """The number of new episodes."""
        return sum(point.episodes for point in self.points)

    def to_dict(self) -> dict[str, Any]:
        """Return what `rollout branch --json` prints."""
        plain = {
            "points": [each.model_dump() for each in self.points],
            "stored_in": self.stored_in and str(self.stored_in),
        }
        return {"ok": self.ok, "episodes": self.episodes, **vars(self), **plain}
