"""What is to be played, as plain data that can be sent to another process."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rollout_envs.adapter import Adapter

from ..episodes.stream import MAX_FAILURE_RATE
from ..pool.pool import Resume
from ..pool.settings import Timeouts
from ..pool.targets import Target
from .policy_spec import PolicySpec
from .tasks import Split, TaskSet

DEFAULT_CONCURRENCY = 32
DEFAULT_MAX_STEPS = 1000  # some envs never end an episode


@dataclass(frozen=True, kw_only=True)
class EnvSpec:
    """How to reach one env. `concurrency` is shared by all its cells."""

    name: str
    targets: list[Target]
    adapter: Adapter
    timeouts: Timeouts
    transport: Literal["ws", "http"] = "ws"
    resume: Resume | None = None
    reuse: bool = True
    concurrency: int = DEFAULT_CONCURRENCY
    chaos: float = 0.0


@dataclass(frozen=True, kw_only=True)
class CellSpec:
    """How to play one policy's episodes. `reset` is added to every task."""

    id: str
    policy_name: str
    policy: PolicySpec
    params: Mapping[str, Any] = field(default_factory=dict)
    samples: int = 1
    max_steps: int = DEFAULT_MAX_STEPS
    penalty: float | None = None
    reset: Mapping[str, Any] = field(default_factory=dict)
    first_task: Mapping[str, Any] = field(default_factory=dict)
    """Filled in by the driver, for an env that shows its tools only after a reset."""


@dataclass(frozen=True)
class EnvPlan:
    """Every cell of an env plays the same tasks."""

    env: EnvSpec
    tasks: TaskSet | Split
    cells: list[CellSpec]


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    kind: Literal["run", "sweep"]
    envs: list[EnvPlan]
    out: Path | None
    max_failure_rate: float = MAX_FAILURE_RATE
    retry_failed: bool = False
    moved: bool = False
    """Whether other addresses than those on record stand for the same servers."""
