"""Thousands of OpenEnv sessions from one process.

Every episode handed back is one that a single env instance really produced. Anything else is
reported as lost, and a lost episode has no reward.
"""

import importlib
import typing

if typing.TYPE_CHECKING:
    from rollout_envs.adapters.adapter import Adapter as Adapter
    from rollout_transports.endpoint import Endpoint as Endpoint
    from rollout_transports.errors import AuthFailed as AuthFailed
    from rollout_transports.errors import ConnectFailed as ConnectFailed
    from rollout_transports.errors import EnvError as EnvError
    from rollout_transports.errors import EpisodeLost as EpisodeLost
    from rollout_transports.errors import InvalidAction as InvalidAction
    from rollout_transports.errors import PoolTimeout as PoolTimeout
    from rollout_transports.errors import ProtocolError as ProtocolError
    from rollout_transports.errors import RolloutError as RolloutError
    from rollout_transports.errors import StepTimeout as StepTimeout
    from rollout_transports.errors import TooManyFailures as TooManyFailures
    from rollout_transports.errors import UsageError as UsageError
    from rollout_transports.launchers import Command as Command
    from rollout_transports.launchers import Docker as Docker
    from rollout_transports.messages import StepResult as StepResult
    from rollout_transports.wire.shape import Wire as Wire

    from .agents.harness.context import AgentContext as AgentContext
    from .agents.harness.harness import Harness as Harness
    from .agents.judge import Judge as Judge
    from .agents.players import Players as Players
    from .agents.policy import ModelPolicy as ModelPolicy
    from .agents.training_rows import TokenRecord as TokenRecord
    from .agents.training_rows import flatten as flatten
    from .agents.training_rows import training_rows as training_rows
    from .cluster.cluster import RayCluster as RayCluster
    from .collection.collect import collect as collect
    from .collection.feeder import Feeder as Feeder
    from .collection.mix import Mix as Mix
    from .collection.sync_feeder import SyncFeeder as SyncFeeder
    from .episodes.batching import batched as batched
    from .episodes.doubts import Doubt as Doubt
    from .episodes.episode import Decision as Decision
    from .episodes.episode import EndEpisode as EndEpisode
    from .episodes.episode import Episode as Episode
    from .episodes.episode import Step as Step
    from .episodes.episode import Turn as Turn
    from .episodes.group import Group as Group
    from .episodes.views import view_of as view_of
    from .inspection.api import check as check
    from .inspection.findings import CheckReport as CheckReport
    from .loadtest.api import load as load
    from .loadtest.load_result import LoadResult as LoadResult
    from .loadtest.results import Latency as Latency
    from .loadtest.results import LevelResult as LevelResult
    from .options import RetryPolicy as RetryPolicy
    from .options import Timeouts as Timeouts
    from .options import Tree as Tree
    from .pool.context import PoolStats as PoolStats
    from .pool.local import Local as Local
    from .pool.pool import Pool as Pool
    from .pool.session import Session as Session
    from .pool.sync import SyncPool as SyncPool
    from .pool.sync import SyncSession as SyncSession
    from .reports.api import Report as Report
    from .reports.api import report as report
    from .reports.results import CellScore as CellScore
    from .reports.results import Comparison as Comparison
    from .runs.api import branch as branch
    from .runs.api import rescore as rescore
    from .runs.api import run as run
    from .runs.api import sweep as sweep
    from .runs.branch_result import BranchResult as BranchResult
    from .runs.result import CellResult as CellResult
    from .runs.result import RunResult as RunResult
    from .store.curves import BranchPoint as BranchPoint

# Each is imported on first use, so that the command can take Ctrl-C from its first moment.
_HOMES = {
    "rollout_envs.adapters.adapter": "Adapter",
    "rollout_transports.endpoint": "Endpoint",
    "rollout_transports.errors": (
        "AuthFailed ConnectFailed EnvError EpisodeLost InvalidAction PoolTimeout "
        "ProtocolError RolloutError StepTimeout TooManyFailures UsageError"
    ),
    "rollout_transports.launchers": "Command Docker",
    ".pool.local": "Local",
    "rollout_transports.messages": "StepResult",
    "rollout_transports.wire.shape": "Wire",
    ".agents.harness.context": "AgentContext",
    ".agents.harness.harness": "Harness",
    ".agents.judge": "Judge",
    ".agents.players": "Players",
    ".episodes.views": "view_of",
    ".agents.policy": "ModelPolicy",
    ".agents.training_rows": "TokenRecord flatten training_rows",
    ".cluster.cluster": "RayCluster",
    ".episodes.batching": "batched",
    ".collection.collect": "collect",
    ".episodes.doubts": "Doubt",
    ".episodes.episode": "Decision EndEpisode Episode Step Turn",
    ".collection.feeder": "Feeder",
    ".collection.mix": "Mix",
    ".episodes.group": "Group",
    ".collection.sync_feeder": "SyncFeeder",
    ".inspection.api": "check",
    ".inspection.findings": "CheckReport",
    ".loadtest.api": "load",
    ".loadtest.load_result": "LoadResult",
    ".loadtest.results": "Latency LevelResult",
    ".pool.context": "PoolStats",
    ".pool.pool": "Pool",
    ".pool.session": "Session",
    ".options": "RetryPolicy Timeouts Tree",
    ".pool.sync": "SyncPool SyncSession",
    ".reports.api": "Report report",
    ".reports.results": "CellScore Comparison",
    ".runs.api": "branch rescore run sweep",
    ".runs.branch_result": "BranchResult",
    ".runs.result": "CellResult RunResult",
    ".store.curves": "BranchPoint",
}

if not typing.TYPE_CHECKING:  # or type checkers would accept any misspelt name
    _HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}
    __all__ = sorted(_HOME_OF)

    def __dir__() -> list[str]:
        return __all__

    def __getattr__(name: str) -> object:
        if name not in _HOME_OF:
            raise AttributeError(f"module 'rollout' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_HOME_OF[name], __name__), name)
        return value
