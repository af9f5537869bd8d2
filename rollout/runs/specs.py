"""The checked plan of a run or a sweep, which the driver plays."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..episodes.rules import Rules
from ..episodes.scoring import Scoring
from ..options import RunOptions, StorageOptions
from ..pool.env_settings import EnvSettings
from ..store.retry import Retry
from ..tasks.task_set import Split, TaskSet
from .gate import Gate
from .policy_spec import PolicySpec


@dataclass(frozen=True, kw_only=True)
class CellSpec:
    """One policy on one env, at the grid point `params`. `reset` is added to every task."""

    id: str
    label: str
    policy: PolicySpec
    params: Mapping[str, Any]
    samples: int
    rules: Rules
    reset: Mapping[str, Any]


@dataclass(frozen=True)
class EnvSpec:
    """One env and its cells, which all play the same tasks and share its sessions."""

    name: str
    settings: EnvSettings
    options: RunOptions
    tasks: TaskSet | Split
    scoring: Scoring
    cells: list[CellSpec]


@dataclass(frozen=True)
class RunSpec:
    """All the envs of a run or a sweep, what its result must meet, and where it is stored."""

    kind: Literal["run", "sweep"]
    envs: list[EnvSpec]
    gate: Gate
    storage: StorageOptions
    out: Path | None
    retry: Retry
