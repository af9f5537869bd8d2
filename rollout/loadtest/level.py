"""One level of load, described in full so that any process can generate it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import Self

from rollout_envs.adapters.adapter import Adapter
from rollout_transports.endpoint import Endpoint
from rollout_transports.link import LinkSettings

from ..episodes.episode import Policy
from .checks import Check
from .resets import Reset


@dataclass(frozen=True, kw_only=True)
class Script:
    """What every episode does. It repeats the encoded `action`, or else asks the `policy`."""

    name: str
    adapter: Adapter
    link: LinkSettings
    resets: tuple[Reset, ...]
    action: bytes | None
    policy: Policy | None
    steps: int
    think: tuple[float, float]
    """The least and the most."""
    checks: tuple[Check, ...]
    reuse_sockets: bool

    @property
    def transport(self) -> str:
        return self.link.transport or "ws"


@dataclass(frozen=True, kw_only=True)
class Level:
    """`sessions` that play episodes back to back or, with a `rate`, the most that may be open.

    Without a rate, a `duration` of 0 is a burst: one episode from each session.
    """

    endpoints: tuple[Endpoint, ...]
    script: Script
    sessions: int
    rate: float | None = None
    ramp: float = 0
    duration: float = 0
    grace: float = 0
    files_per_session: int = 1
    """Two for a builtin env, whose end of each socket is in this process too."""
    part: int = 0
    parts: int = 1

    def split(self, parts: int) -> list[Self]:
        """Shares that, run at the same time and merged, make this level."""
        parts = min(parts, self.sessions)
        return [replace(self, part=part, parts=parts) for part in range(parts)]

    def probe(self, sessions: int, *, ramp: float = 0) -> Self:
        """A burst that only asks how many sessions are admitted."""
        script = replace(self.script, steps=0, checks=(), reuse_sockets=False)
        return replace(self, script=script, sessions=sessions, rate=None, duration=0, ramp=ramp)

    @property
    def own_sessions(self) -> range:
        return range(self.part, self.sessions, self.parts)

    @property
    def end(self) -> float:
        """When the last episode may start, in seconds from the first."""
        return self.ramp + self.duration

    def starts(self) -> Iterator[tuple[int, float]]:
        """The number and planned time of each session, or each arrival, in this share."""
        if self.rate is None:
            return ((n, self.ramp * n / max(self.sessions - 1, 1)) for n in self.own_sessions)
        arrivals = ((n, self._arrival(n)) for n in count(self.part, self.parts))
        return takewhile(lambda arrival: arrival[1] < self.end, arrivals)

    def _arrival(self, number: int) -> float:
        assert self.rate is not None
        steady = number / self.rate
        if steady < self.ramp / 2:  # the rate climbs in a straight line
            return math.sqrt(2 * steady * self.ramp)
        return steady + self.ramp / 2
