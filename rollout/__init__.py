"""Thousands of OpenEnv sessions from one process.

Every episode handed back is one that a single env instance really produced. Anything else is
reported as lost, and a lost episode has no reward.
"""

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
from rollout_transports.messages import StepResult

from .collection.collect import collect
from .collection.episode import Decision, EndEpisode, Episode, Step
from .collection.group import Group
from .pool.pool import Pool
from .pool.session import Session
from .pool.stats import PoolStats
from .pool.sync import SyncPool, SyncSession
from .settings import RetryPolicy, Timeouts

__all__ = [
    "Adapter",
    "AuthFailed",
    "ConnectFailed",
    "Decision",
    "EndEpisode",
    "Endpoint",
    "EnvError",
    "Episode",
    "EpisodeLost",
    "Group",
    "InvalidAction",
    "Pool",
    "PoolStats",
    "PoolTimeout",
    "ProtocolError",
    "RetryPolicy",
    "RolloutError",
    "Session",
    "Step",
    "StepResult",
    "StepTimeout",
    "SyncPool",
    "SyncSession",
    "Timeouts",
    "TooManyFailures",
    "UsageError",
    "collect",
]
