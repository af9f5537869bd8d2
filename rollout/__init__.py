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

from .collection.collect import collect
from .collection.episode import Decision, EndEpisode, Episode, Step
from .collection.group import Group
from .pool.pool import Pool
from .pool.session import Session
from .pool.stats import PoolStats
from .pool.sync import SyncPool, SyncSession
from .settings import RetryPolicy, Timeouts

if typing.TYPE_CHECKING:
    from .cluster import RayCluster
    from .evaluation import CellResult, RunResult, run, sweep
    from .inspection import CheckReport, check
    from .loadtest import Latency, LevelResult, LoadResult, load
    from .models import ModelPolicy
    from .reports import CellScore, Comparison, Report, report
    from .training import Feeder, SyncFeeder, TokenRecord, batched, flatten

# Imported on first use, to keep `import rollout` quick.
_LAZY = {
    "training": ("Feeder", "SyncFeeder", "TokenRecord", "batched", "flatten"),
    "models": ("ModelPolicy",),
    "evaluation": ("CellResult", "RunResult", "run", "sweep"),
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
