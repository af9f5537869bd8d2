"""A pool's counters, and the state that all its parts share."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, fields

from rollout_transports.concurrency import TaskOwner
from rollout_transports.endpoint import Endpoint
from rollout_transports.host_connector import new_series

from .env_settings import EnvSettings


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolStats:
    """A snapshot of a pool: its totals so far, and how busy it is now."""

    resets: int = 0
    """Resets answered with an observation, not counting those of replays."""
    steps: int = 0
    """Steps answered with an observation, not counting those of replays."""
    reconnects: int = 0
    """Links that were replaced."""
    reattaches: int = 0
    """Reconnects that got back the same env instance, which the server had kept."""
    replays: int = 0
    """Replays whose replies matched the recorded ones."""
    lost: int = 0
    """Times that `EpisodeLost` was reported, whether or not the episode was then restarted."""
    refusals: int = 0
    """Connections that a full server turned away."""
    open: int = 0
    """Links that are open."""
    leased: int = 0
    """Sessions that callers hold."""
    waiting: int = 0
    """Callers that are waiting for sessions."""


TOTALS = [each.name for each in fields(PoolStats) if each.name not in ("open", "leased", "waiting")]
"""The fields of `PoolStats` that add up over a pool's life."""


def sum_stats(*stats: PoolStats) -> PoolStats:
    """Return the stats of several pools as one."""
    names = (each.name for each in fields(PoolStats))
    return PoolStats(**{name: sum(getattr(each, name) for each in stats) for name in names})


@dataclass(slots=True)
class PoolContext:
    """The settings, counters and background tasks that all parts of one pool share."""

    settings: EnvSettings
    endpoints: list[Endpoint] = field(default_factory=list)
    """The servers that the pool's targets gave, while it is open."""
    counters: dict[str, int] = field(default_factory=lambda: dict.fromkeys(TOTALS, 0))
    tasks: TaskOwner = field(default_factory=TaskOwner)
    deals: Iterator[int] = field(default_factory=itertools.count)
    """The numbers for resets that belong to no task. They are counted in `series`."""
    series: str = field(default_factory=new_series)
    disk: str | None = None
    """How rollout's host keeps an episode's files private, if the pool has reached one."""
    episodes_moving: int = 0
    episodes_ended: int = 0
    """With `episodes_moving`, the progress of all runners, which extends a wait for a session."""
