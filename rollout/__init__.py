"""Thousands of OpenEnv sessions from one process.

Every episode handed back is one that a single env instance really produced. Anything else is
reported as lost, and a lost episode has no reward.
"""

import importlib
import typing

if typing.TYPE_CHECKING:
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
    from rollout_transports.wire.shape import Wire

    from .agents.judge import Judge
    from .agents.policy import ModelPolicy
    from .agents.tokens import TokenRecord, flatten, training_rows
    from .cluster.cluster import RayCluster
    from .episodes.batching import batched
    from .episodes.doubts import Doubt
    from .episodes.episode import Decision, EndEpisode, Episode, Step, Turn
    from .episodes.group import Group
    from .inspection.api import check
    from .inspection.findings import CheckReport
    from .loadtest.api import load
    from .loadtest.load_result import LoadResult
    from .loadtest.results import Latency, LevelResult
    from .pool.context import PoolStats
    from .pool.local import Local
    from .pool.pool import Pool
    from .pool.session import Session
    from .pool.settings import RetryPolicy, Timeouts
    from .pool.sync import SyncPool, SyncSession
    from .reports.api import Report, report
    from .reports.results import CellScore, Comparison
    from .runs.api import run, sweep
    from .runs.result import CellResult, RunResult
    from .training.collect import collect
    from .training.feeder import Feeder
    from .training.mix import Mix
    from .training.sync_feeder import SyncFeeder

# Each is imported on first use, so that the command can take Ctrl-C from its first moment.
_HOMES = {
    "rollout_envs.adapter": "Adapter",
    "rollout_transports.endpoint": "Endpoint",
    "rollout_transports.errors": (
        "AuthFailed ConnectFailed EnvError EpisodeLost InvalidAction PoolTimeout "
        "ProtocolError RolloutError StepTimeout TooManyFailures UsageError"
    ),
    "rollout_transports.launchers": "Command Docker",
    "rollout.pool.local": "Local",
    "rollout_transports.messages": "StepResult",
    "rollout_transports.wire.shape": "Wire",
    ".agents.judge": "Judge",
    ".agents.policy": "ModelPolicy",
    ".agents.tokens": "TokenRecord flatten training_rows",
    ".cluster.cluster": "RayCluster",
    ".episodes.batching": "batched",
    ".training.collect": "collect",
    ".episodes.doubts": "Doubt",
    ".episodes.episode": "Decision EndEpisode Episode Step Turn",
    ".training.feeder": "Feeder",
    ".training.mix": "Mix",
    ".episodes.group": "Group",
    ".training.sync_feeder": "SyncFeeder",
    ".inspection.api": "check",
    ".inspection.findings": "CheckReport",
    ".loadtest.api": "load",
    ".loadtest.load_result": "LoadResult",
    ".loadtest.results": "Latency LevelResult",
    ".pool.context": "PoolStats",
    ".pool.pool": "Pool",
    ".pool.session": "Session",
    ".pool.settings": "RetryPolicy Timeouts",
    ".pool.sync": "SyncPool SyncSession",
    ".reports.api": "Report report",
    ".reports.results": "CellScore Comparison",
    ".runs.api": "run sweep",
    ".runs.result": "CellResult RunResult",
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
    "Doubt",
    "EndEpisode",
    "Endpoint",
    "EnvError",
    "Episode",
    "EpisodeLost",
    "Feeder",
    "Group",
    "InvalidAction",
    "Judge",
    "Latency",
    "LevelResult",
    "LoadResult",
    "Local",
    "Mix",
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
    "Turn",
    "UsageError",
    "Wire",
    "batched",
    "check",
    "collect",
    "flatten",
    "load",
    "report",
    "run",
    "sweep",
    "training_rows",
]


def __dir__() -> list[str]:
    return __all__


if not typing.TYPE_CHECKING:  # or type checkers would accept any misspelt name

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names.split():
                value = globals()[name] = getattr(importlib.import_module(home, __name__), name)
                return value
        raise AttributeError(f"module 'rollout' has no attribute {name!r}")
