"""What a pool counts."""

from dataclasses import dataclass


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
    """Totals since the pool opened, and then three figures of the moment."""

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
