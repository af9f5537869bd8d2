"""What is to be played, checked and ready."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ..episodes.rules import Rules
from ..episodes.scoring import Scoring
from ..pool.env_settings import EnvSettings
from ..store.retry import Retry
from ..tasks.task_set import Split, TaskSet
from .policy_spec import PolicySpec


@dataclass(frozen=True, kw_only=True)
class CellSpec:
    """How to play one policy's episodes. `reset` is added to every task."""

    id: str
    label: str
    policy: PolicySpec
    params: Mapping[str, Any]
    samples: int
    rules: Rules
    reset: Mapping[str, Any]


@dataclass(frozen=True)
class EnvSpec:
    """Every cell of an env plays the same tasks, and they share its sessions."""

    name: str
    settings: EnvSettings
    tasks: TaskSet | Split
    scoring: Scoring
    cells: list[CellSpec]


@dataclass(frozen=True)
class RunSpec:
    kind: Literal["run", "sweep"]
    envs: list[EnvSpec]
    max_failure_rate: float
    max_unknown: float
    out: Path | None = None
    retry: Retry = field(default_factory=Retry)
    moved: bool = False
    """Whether other addresses than those on record stand for the same servers."""
    accept_changes: bool = False
    """Whether to resume although the user's code is not the code on record."""
