"""The settings and tallies that all parts of one pool share."""

from dataclasses import dataclass, field

from rollout_envs.adapter import Adapter
from rollout_transports.concurrency import TaskOwner
from rollout_transports.link import LinkSettings

from .settings import RetryPolicy, Timeouts
from .stats import Counters


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolContext:
    size: int
    adapter: Adapter
    replay: bool
    retry: RetryPolicy
    timeouts: Timeouts
    reuse: bool
    max_handshakes: int
    links: LinkSettings
    counters: Counters = field(default_factory=Counters)
    tasks: TaskOwner = field(default_factory=TaskOwner)
