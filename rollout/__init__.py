"""Thousands of OpenEnv sessions from one process.

Every episode handed back is one that a single env instance really produced. Anything else is
reported as lost, and a lost episode has no reward.
"""

import importlib
import typing

from rollout_envs.adapter import Adapter
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import (
    AuthFailed,
    ConnectFailed,
    EnvError,
    EpisodeLost,
    InvalidAction,
    PoolTimeout,
    ProtocolError,
    RolloutError,
    StepTimeout,
    TooManyFailures,
    UsageError,
)
from rollout_transports.launchers import Command, Docker
from rollout_transports.messages import StepResult

from .episodes.collect import collect
from .episodes.episode import Decision, EndEpisode, Episode, Step
from .episodes.group import Group
from .pool.pool import Pool
from .pool.session import Session
from .pool.settings import RetryPolicy, Timeouts
from .pool.stats import PoolStats
from .pool.sync import SyncPool, SyncSession

if typing.TYPE_CHECKING:
    from .agents.policy import ModelPolicy
    from .agents.tokens import TokenRecord, flatten
    from .cluster import RayCluster
    from .episodes.batching import batched
    from .episodes.feeder import Feeder
    from .episodes.sync_feeder import SyncFeeder
    from .inspection import CheckReport, check
    from .loadtest import Latency, LevelResult, LoadResult, load
    from .reports import CellScore, Comparison, Report, report
    from .runs.api import run, sweep
    from .runs.result import CellResult, RunResult

# Imported on first use, to keep `import rollout` quick.
_LAZY = {
    "agents.policy": ("ModelPolicy",),
    "agents.tokens": ("TokenRecord", "flatten"),
    "episodes.batching": ("batched",),
    "episodes.feeder": ("Feeder",),
    "episodes.sync_feeder": ("SyncFeeder",),
    "runs.api": ("run", "sweep"),
    "runs.result": ("CellResult", "RunResult"),
    "reports": ("CellScore", "Comparison", "Report", "report"),
    "inspection": ("CheckReport", "check"),
    "loadtest": ("Latency", "LevelResult", "LoadResult", "load"),
    "cluster": ("RayCluster",),
}

__all__ = [
    "Adapter",
    "AuthFailed",
    "CellResult",
    "CellScore",
    "CheckReport",
    "Command",
    "Comparison",
    "ConnectFailed",
    "Decision",
    "Docker",
    "EndEpisode",
    "Endpoint",
    "EnvError",
    "Episode",
    "EpisodeLost",
    "Feeder",
    "Group",
    "InvalidAction",
    "Latency",
    "LevelResult",
    "LoadResult",
    "ModelPolicy",
    "Pool",
    "PoolStats",
    "PoolTimeout",
    "ProtocolError",
    "RayCluster",
    "Report",
    "RetryPolicy",
    "RolloutError",
    "RunResult",
    "Session",
    "Step",
    "StepResult",
    "StepTimeout",
    "SyncFeeder",
    "SyncPool",
    "SyncSession",
    "Timeouts",
    "TokenRecord",
    "TooManyFailures",
    "UsageError",
    "batched",
    "check",
    "collect",
    "flatten",
    "load",
    "report",
    "run",
    "sweep",
]


def __dir__() -> list[str]:
    return __all__


if not typing.TYPE_CHECKING:  # or type checkers would accept any misspelt name

    def __getattr__(name: str) -> object:
        for package, names in _LAZY.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{package}"), name)
        raise AttributeError(f"module 'rollout' has no attribute {name!r}")
