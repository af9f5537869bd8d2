"""The settings and counts that all parts of one pool share."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from rollout_transports.concurrency import TaskOwner
from rollout_transports.endpoint import Endpoint
from rollout_transports.host_connector import new_series

from .env_settings import EnvSettings


@dataclass(slots=True)
class Counters:
    resets: int = 0
    steps: int = 0
    reconnects: int = 0
    reattaches: int = 0
    replays: int = 0
    lost: int = 0
    refusals: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolStats:
    """What a pool has counted so far. `open`, `leased` and `waiting` are of this moment."""

    resets: int = 0
    steps: int = 0
    """Steps answered with an observation, not counting those of replays."""
    reconnects: int = 0
    """Links that were replaced."""
    reattaches: int = 0
    replays: int = 0
    """Replays that agreed with the record."""
    lost: int = 0
    """Times that `EpisodeLost` was reported, whether or not the episode was then restarted."""
    refusals: int = 0
    """Connections that a full server turned away."""
    open: int = 0
    leased: int = 0
    waiting: int = 0
    """Callers that are waiting for sessions."""


@dataclass(slots=True)
class PoolContext:
    settings: EnvSettings
    endpoints: list[Endpoint] = field(default_factory=list)
    """What the targets opened to, while the pool is open."""
    counters: Counters = field(default_factory=Counters)
    tasks: TaskOwner = field(default_factory=TaskOwner)
    deals: Iterator[int] = field(default_factory=itertools.count)
    series: str = field(default_factory=new_series)
    """These two number the resets that are no task's."""
    disk: str | None = None
    """How our host keeps an episode's files private, if the pool has met one."""
    episodes_moving: int = 0
    episodes_ended: int = 0
    """Of all its runners. Each waits for a session as long as there is such progress."""
