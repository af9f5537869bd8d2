"""The options of a load test, from which its keywords and its flags are derived."""

from typing import Annotated, Any, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator

from ..options.base import ABOVE_ZERO, FINITE, Count, Names, Options, option, real, whole
from ..options.env import Transport
from ..options.play import Columns

LOCAL_CEILING = 16_384
REMOTE_CEILING = 64
DAY = 86_400

T = TypeVar("T")


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


_OneOrMore = Annotated[list[T], BeforeValidator(as_list)]
_Pause = Annotated[float, real(0, DAY, "S", f"seconds, from 0 to {DAY}")]
_Seconds = Annotated[float, real(ABOVE_ZERO, DAY, "S", f"seconds, more than 0 and up to {DAY}")]
_Rate = Annotated[float, real(ABOVE_ZERO, FINITE, "R", "a number above 0")]


class LoadOptions(Options, frozen=True):
    """What a load test sends, how much of it, and what it requires. See also `EnvOptions`."""

    action: Any = option((), "What every step sends. Several are compared.", "JSON")
    policy: Any = option(None, "Chooses the actions instead.", "MODULE:FUNCTION")
    task: Any = option({}, "The arguments of every reset.", "JSON", secret=True)
    tasks: Any = option(None, "Reset arguments to take in turn, as for `run`.", "FILE", secret=True)
    meta: Columns = option((), "A column of the tasks to keep from the env.", "COLUMN")
    steps: Annotated[int, whole(0, 10**9)] | None = option(
        None, "Steps in an episode: by default 10, or 1 over stock HTTP.", "K"
    )
    think: Annotated[_OneOrMore[_Pause], Field(min_length=1, max_length=2)] = option(
        [0], "Idle seconds before each step, or the range to draw them from.", "S[..S]"
    )
    checks: Any = option(
        (),
        "A test of each reply: MODULE:FUNCTION, or like 'reward>=0'.",
        "[NAME=]CHECK",
        flag="check",
    )
    reuse_sockets: bool = option(False, "Keep a session's socket between episodes.")

    sessions: _OneOrMore[Count] = option(
        [], "Sessions that play episodes back to back: by default 1.", "N[,N...]"
    )
    rate: _OneOrMore[_Rate] = option([], "Episodes to start each second instead.", "R[,R...]")
    burst: bool = option(False, "Play one episode from each session, all at once.")
    find_capacity: bool = option(False, "Search for the most sessions that pass.")
    duration: _Seconds | None = option(None, "Seconds in a level: by default 10, or 3 in a search.")
    ramp: _Pause = option(0, "Seconds taken to reach each level.")
    repeat: Count = option(1, "Run each level this many times.")
    transports: Annotated[list[Transport], Field(min_length=1)] = option(
        [], "Transports to compare, in place of the env's own.", flag=False
    )

    thresholds: Names = option(
        (), "Fail unless this holds, like 'step.p99<250ms'.", "RULE", flag="threshold"
    )
    stop_early: bool = option(False, "End the test once a threshold is missed.")
    max_sessions: Annotated[int, whole(1, 10**7)] | None = option(
        None, f"The ceiling: by default {REMOTE_CEILING}, or {LOCAL_CEILING} on this machine."
    )
    grace: _Seconds | None = option(None, "Seconds for episodes to finish after a level.")
    drain: _Pause = option(60, "The most seconds to wait for free slots between levels.")

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.rate and (self.sessions or self.burst or self.find_capacity):
            raise ValueError(
                "a rate cannot go with sessions, a burst or a capacity search; choose one "
                "(--max-sessions bounds the sessions that a rate may open)"
            )
        if self.think[0] > self.think[-1]:
            raise ValueError("the range of think times is backwards; give the least first")
        if self.reuse_sockets and (self.rate or self.burst):
            raise ValueError(
                "with a rate or a burst a session plays one episode, so it has no socket to "
                "reuse; use --sessions with a duration"
            )
        if self.burst and self.duration:
            raise ValueError("a burst is one episode from each session; leave out the duration")
        if self.find_capacity and len(self.sessions) > 1:
            raise ValueError("a capacity search picks its own levels; give only the first")
        return self
