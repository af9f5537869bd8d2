"""One level of load, described in full so that any process can generate it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import Any, NamedTuple, Self

from rollout_envs.adapters.adapter import Adapter
from rollout_transports.endpoint import Endpoint
from rollout_transports.link import LinkSettings

from ..episodes.episode import Policy
from .checks import Check


class Reset(NamedTuple):
    """A task, encoded in advance, and the columns that are kept from the env."""

    body: bytes
    task: dict[str, Any]
    meta: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Script:
    """What every episode of a level does: repeat the encoded `action`, or else ask `policy`."""

    name: str
    adapter: Adapter
    link: LinkSettings
    resets: tuple[Reset, ...]
    action: bytes | None
    policy: Policy | None
    steps: int
    think: tuple[float, float]
    """The range from which the pause before each step is drawn, in seconds."""
    checks: tuple[Check, ...]
    reuse_sockets: bool

    @property
    def transport(self) -> str:
        return self.link.transport or "ws"


@dataclass(frozen=True, kw_only=True)
class Level:
    """An amount of load: `sessions` that play episodes back to back, or `rate` arrivals a second.

    With a rate, `sessions` is the most that may be open. Without one, a `duration` of 0 is a
    burst, in which each session plays one episode.
    """

    endpoints: tuple[Endpoint, ...]
    script: Script
    sessions: int
    rate: float | None = None
    ramp: float = 0
    duration: float = 0
    grace: float = 0
    files_per_session: int = 1
    """It is two for a builtin env, which holds the other end of each socket in this process."""
    part: int = 0
    parts: int = 1
    """A level that is split among processes has `parts` shares, and this is number `part`."""

    def split(self, parts: int) -> list[Self]:
        """Divide the level into shares for processes that run at the same time."""
        parts = min(parts, self.sessions)
        return [replace(self, part=part, parts=parts) for part in range(parts)]

    def probe(self, sessions: int, *, ramp: float = 0) -> Self:
        """Return a burst that takes no steps, to find how many sessions the server admits."""
        script = replace(self.script, steps=0, checks=(), reuse_sockets=False)
        return replace(self, script=script, sessions=sessions, rate=None, duration=0, ramp=ramp)

    @property
    def session_numbers(self) -> range:
        return range(self.part, self.sessions, self.parts)

    @property
    def end(self) -> float:
        """The last time at which an episode may start, in seconds from the first."""
        return self.ramp + self.duration

    def starts(self) -> Iterator[tuple[int, float]]:
        """Yield the number and planned start of each session, or each arrival, in this share."""
        if self.rate is None:
            return ((n, self.ramp * n / max(self.sessions - 1, 1)) for n in self.session_numbers)
        arrivals = ((n, self._arrival_time(n)) for n in count(self.part, self.parts))
        return takewhile(lambda arrival: arrival[1] < self.end, arrivals)

    def _arrival_time(self, number: int) -> float:
        assert self.rate is not None
        steady = number / self.rate
        if steady < self.ramp / 2:  # the rate climbs in a straight line
            return math.sqrt(2 * steady * self.ramp)
        return steady + self.ramp / 2
