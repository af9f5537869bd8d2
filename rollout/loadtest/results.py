"""The figures of one level of a load test, as frozen data. Times are in seconds."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from ddsketch import DDSketch

from .causes import Kind, Phase
from .level import Level
from .measurement import Measurement, Stop

Bottleneck: TypeAlias = Literal["refusals", "latency", "errors", "drops", "rate_limit", "generator"]

_SATURATED_CPU = 0.9
_SATURATED_LAG = 0.05


@dataclass(frozen=True)
class Latency:
    """A distribution of waits, in seconds and within 0.5%. With a `count` of 0 the rest is `None`.

    A timeout counts with the time that it waited. Other failures are left out.
    """

    count: int = 0
    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None


@dataclass(frozen=True)
class Failure:
    """The `count` of episodes that failed in one way, with the message of one as an `example`."""

    cause: Kind
    phase: Phase
    code: int | str | None
    status: int | None
    count: int
    example: str
    upstream_status: int | None = None


@dataclass(frozen=True)
class CheckCount:
    """How many `episodes` one check was applied to, and how many of them `failed`."""

    name: str
    episodes: int
    failed: int
    failure_rate: float | None


@dataclass(frozen=True)
class ServerProcess:
    """How many episodes one process played, going by the host and pid in their observations."""

    host: str | None
    pid: str | None
    episodes: int


@dataclass(frozen=True)
class Moment:
    """One interval of a timeline: its counts, the most `open` sessions, and its waits."""

    start: float
    seconds: float
    steps: int
    succeeded: int
    refused: int
    failed: int
    open: int
    slowest: float
    median: float = 0


@dataclass(frozen=True)
class GeneratorLoad:
    """How busy the test itself was. If it was `saturated`, latencies include its own queue."""

    cpu: float
    cpu_seconds: float
    loop_lag: Latency
    saturated: bool


@dataclass(frozen=True, kw_only=True)
class LevelResult:
    """The figures of one level of load. Times are in seconds.

    Attributes:
        sessions, rate, transport, action, repetition: Which level this is.
        seconds, requests, steps, steps_per_second, episodes_per_second: Throughput, with the ramp.
        succeeded, refused, failed, not_started: Episodes. One is not started if `max_sessions`
            are open, or this machine has no socket left.
        success_rate, error_rate: The share of those four that succeeded, and the rest.
        own_refusals: Refusals while a broken session of this test may still have held the slot.
            They count in no rate.
        peak_sessions: The most sessions admitted at once.
        connect, reset, step, episode: The `Latency` of each phase, and of whole episodes.
        timeouts, env_errors, drops, http_statuses, close_codes: Failed episodes, by kind.
        failures: Each cause of failure, with its phase, count and an example.
        workers: Episodes by server process, if observations have a `pid` or name a host.
        generator: The test's own CPU use and loop lag.
        timeline: Counts and waits over time, in at most 240 intervals.
        checks, check_failure_rate: The counts of each check, and the rate for all together.
        stopped: Why the level ended early, if it did.
        passed, breaches: The verdict, and the thresholds that were missed.
    """

    sessions: int | None
    rate: float | None
    transport: str
    action: str
    repetition: int
    seconds: float

    succeeded: int
    refused: int
    failed: int
    not_started: int
    own_refusals: int
    success_rate: float | None
    error_rate: float | None
    peak_sessions: int
    requests: int
    steps: int
    steps_per_second: float
    episodes_per_second: float

    connect: Latency
    reset: Latency
    step: Latency
    episode: Latency

    timeouts: int
    env_errors: int
    drops: int
    http_statuses: dict[str, int]
    close_codes: dict[str, int]
    failures: list[Failure]
    workers: list[ServerProcess]
    generator: GeneratorLoad
    timeline: list[Moment] = field(repr=False)

    checks: list[CheckCount] = field(default_factory=list)
    check_failure_rate: float | None = None

    stopped: Stop | None
    breaches: list[str] = field(default_factory=list)
    passed: bool = True


@dataclass
class Capacity:
    """The result of one capacity search. Unless it is `exact`, the server may hold more."""

    transport: str
    action: str
    sessions: int = 0
    exact: bool = False
    gave_way: Bottleneck | None = None
    slots: int | None = None
    """If the search ended in refusals, the most sessions held when more were offered."""


def latency_of(histogram: DDSketch) -> Latency:
    """Return a histogram's count, mean and percentiles."""
    count = round(histogram.count)
    if not count:
        return Latency()

    def at(share: float) -> float | None:
        # The nearest rank. The sketch rounds down, which would drop the slowest of a few samples.
        return histogram.get_quantile_value(
            min(1, (math.ceil(share * count) - 0.5) / (count - 1 or 1))
        )

    return Latency(count, histogram.avg, at(0.5), at(0.9), at(0.95), at(0.99), at(1))


def summarise(level: Level, repetition: int, measured: Measurement) -> LevelResult:
    """Return the level's figures, before any threshold is applied."""
    kinds: Counter[str] = Counter()
    statuses: Counter[str] = Counter()
    close_codes: Counter[str] = Counter()
    for cause, count in measured.failures.items():
        kinds[cause.kind] += count
        if cause.status is not None:
            statuses[str(cause.status)] += count
        if cause.kind == "dropped" and cause.code is not None:
            close_codes[str(cause.code)] += count
    episodes = measured.succeeded + measured.refused + measured.failed + measured.not_started
    good, total = measured.succeeded, episodes
    # With reused sockets, admitted sessions play many episodes in the time of one refusal. The
    # success rate is then capped at the share of sessions that got in.
    is_skewed = level.script.reuse_sockets and measured.refused
    if is_skewed and good * level.sessions > total * measured.peak:
        good, total = measured.peak, level.sessions
    seconds, lag = measured.seconds or math.inf, latency_of(measured.loop_lag)
    saturated = measured.cpu >= _SATURATED_CPU or (lag.p95 or 0) >= _SATURATED_LAG

    def count_check(name: str | None) -> CheckCount:
        seen, failed = measured.checked[name], measured.check_failures[name]
        return CheckCount(name or "", seen, failed, failed / seen if seen else None)

    return LevelResult(
        sessions=None if level.rate else level.sessions,
        rate=level.rate,
        transport=level.script.transport,
        action=level.script.name,
        repetition=repetition,
        seconds=measured.seconds,
        succeeded=measured.succeeded,
        refused=measured.refused,
        failed=measured.failed,
        not_started=measured.not_started,
        own_refusals=measured.own_refusals,
        success_rate=good / total if episodes else None,
        error_rate=(total - good) / total if episodes else None,
        peak_sessions=measured.peak,
        requests=measured.requests,
        steps=measured.steps,
        steps_per_second=measured.steps / seconds,
        episodes_per_second=measured.succeeded / seconds,
        connect=latency_of(measured.connect),
        reset=latency_of(measured.reset),
        step=latency_of(measured.step),
        episode=latency_of(measured.episode),
        timeouts=kinds["timeout"],
        env_errors=kinds["env_error"],
        drops=kinds["dropped"],
        http_statuses=dict(statuses),
        close_codes=dict(close_codes),
        failures=[
            Failure(*cause[:4], count, measured.examples[cause], cause.upstream_status)
            for cause, count in measured.failures.most_common()
        ],
        workers=[ServerProcess(*worker, count) for worker, count in measured.workers.most_common()],
        generator=GeneratorLoad(measured.cpu, measured.cpu_seconds, lag, saturated),
        timeline=_moments(measured),
        checks=[count_check(check.name) for check in level.script.checks],
        check_failure_rate=count_check(None).failure_rate,
        stopped=measured.stopped,
    )


def _moments(measured: Measurement) -> list[Moment]:
    width, intervals = measured.timeline.width, list(measured.timeline.intervals)
    if len(intervals) > 1 and measured.seconds < (len(intervals) - 0.5) * width:
        # On its own, a very short last interval would turn a handful of steps into a spike.
        intervals[-2:] = [intervals[-2].joined(intervals[-1])]
    moments = []
    for index, each in enumerate(intervals):
        seconds = width if index < len(intervals) - 1 else measured.seconds - index * width
        counts = each.steps, each.succeeded, each.refused, each.failed, each.open
        moments.append(Moment(index * width, seconds, *counts, each.slowest, each.median))
    return moments
