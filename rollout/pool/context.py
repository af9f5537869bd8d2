"""The settings and tallies that all parts of one pool share."""

from dataclasses import dataclass, field

from rollout_envs.adapter import Adapter
from rollout_transports.link import LinkSettings
from rollout_transports.tasks import Tasks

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
    tasks: Tasks = field(default_factory=Tasks)
