"""What a check found."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from pydantic_core import to_jsonable_python

Rewards: TypeAlias = Literal["each_step", "last_step", "running_total", "none"]


@dataclass(kw_only=True)
class CheckReport:
    """What `check` found.

    `None` always means unknown, and `notes` has the reasons, by the name of the finding.
    """

    endpoint: str
    reachable: bool = False
    problem: str | None = None
    """What stopped the check before its end."""
    dialect: str | None = None
    schema: dict[str, Any] | None = None
    tools: list[str] | None = None
    capacity: int | None = None
    """Known only if the server refused a session."""
    sessions_opened: int = 0
    latency: dict[str, float] = field(default_factory=dict)
    """Median seconds to `connect`, `reset` and `step`."""
    actions_arrive: bool | None = None
    """Whether different actions gave different replies."""
    arguments_arrive: dict[str, bool | None] = field(default_factory=dict)
    """For each argument of the task, whether changing it changed the replies."""
    honours_seed: bool | None = None
    isolated: bool | None = None
    clean_reset: bool | None = None
    private_files: str | None = None
    """On rollout's host, how each episode gets files of its own: `"overlay"` or `"copies"`."""
    replayable: bool | None = None
    volatile: list[str] = field(default_factory=list)
    random_fields: list[str] = field(default_factory=list)
    """Fields that differed between runs of one episode, and are not volatile."""
    attach: bool | None = None
    drawn_actions: list[dict[str, Any]] = field(default_factory=list)
    """What the policy `"random"` played."""
    rewards: Rewards | None = None
    score_candidates: dict[str, float | None] = field(default_factory=dict)
    """Guesses at a `score`, each with its value in one episode. `None` for a URL not read."""
    notes: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    """The options that suit this env. Those whose default suits it are left out."""

    def to_dict(self) -> dict[str, Any]:
        """What `rollout check --json` prints."""
        return dict(to_jsonable_python(self, inf_nan_mode="null"))
