"""Divides an episode's time among the model, the env, scoring and waiting."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from time import monotonic
from typing import Literal, NamedTuple, Protocol, TypeAlias

Phase: TypeAlias = Literal["admission", "session", "env", "policy", "room", "scoring"]
"""What an episode is doing. It waits for `admission` by `max_cost`, a `session` and `room`."""
Wait: TypeAlias = Literal["concurrency", "rate", "server", "budget", "pause"]
"""Why a call of the model is held back. `server` is for one that is full, or is being retried."""

_PART_OF = {"policy": "model", "request": "model", "env": "env", "scoring": "scoring"}


class Latency(NamedTuple):
    """How long one request took, and how many were in flight as it was sent and on average."""

    seconds: float
    load_when_sent: int
    mean_load: float
    tokens: int


class Clock:
    """Gives each moment of an episode to one cause, so that the `seconds` add up to its time.

    A policy may make several calls at once. It is waiting only while none of them is in flight.
    """

    __slots__ = ("_cause", "_phase", "_since", "_within", "latencies", "on_thread", "seconds")

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.latencies: list[Latency] = []
        self.on_thread: float | None = None
        """The seconds of a plain function's latest call, without the wait for its thread."""
        self._phase: Phase | None = None
        self._cause: str | None = None
        self._within: list[str] = []
        self._since = 0.0

    def switch(self, phase: Phase | None) -> None:
        """Count the time from now on under this phase, or with `None` stop counting."""
        now, cause = monotonic(), self._cause
        if cause:
            self.seconds[cause] = self.seconds.get(cause, 0.0) + now - self._since
        self._since, self._phase, self._cause = now, phase, phase
        if self._within and phase == "policy":
            self._cause = "request" if "request" in self._within else self._within[-1]

    @contextmanager
    def within(self, cause: Wait | Literal["request"]) -> Iterator[None]:
        """Count the policy's time in the block under this cause."""
        self._within.append(cause)
        self.switch(self._phase)
        try:
            yield
        finally:
            self._within.remove(cause)
            self.switch(self._phase)

    def add(self, phase: Phase, seconds: float) -> None:
        self.seconds[phase] = self.seconds.get(phase, 0.0) + max(seconds, 0.0)


class _Timed(Protocol):
    clock: Clock


def waiting(episode: _Timed, cause: Wait) -> AbstractContextManager[None]:
    """Return a context whose time counts as waiting, except while a request is in flight."""
    return episode.clock.within(cause)


def parts_of(seconds: Mapping[str, float]) -> dict[str, float]:
    """Return a clock's seconds as the four parts of `Episode.timing`."""
    timing = {"model": 0.0, "env": 0.0, "scoring": 0.0, "waiting": 0.0}
    for cause, spent in seconds.items():
        timing[_PART_OF.get(cause, "waiting")] += spent
    return timing
