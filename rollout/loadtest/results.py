"""What a load test found, as plain frozen data. Times are in seconds."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from ddsketch import DDSketch

from .causes import Kind, Phase
from .level import Level
from .measurement import Measurement, Stop

GaveWay: TypeAlias = Literal["refusals", "latency", "errors", "drops", "rate_limit", "generator"]

_BUSY_CPU = 0.9
_BUSY_LAG = 0.05


@dataclass(frozen=True)
class Latency:
    """Within 0.5% of the true figures, which are `None` if nothing was timed."""

    count: int = 0
    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None


@dataclass(frozen=True)
class Failure:
    cause: Kind
    phase: Phase
    code: int | str | None
    status: int | None
    count: int
    example: str
    upstream_status: int | None = None


@dataclass(frozen=True)
class CheckCount:
    """The `episodes` in which a check saw a reply, and those in which it `failed`."""

    name: str
    episodes: int
    failed: int
    failure_rate: float | None


@dataclass(frozen=True)
class ServerProcess:
    host: str | None
    pid: str | None
    episodes: int


@dataclass(frozen=True)
class Moment:
    """One interval of the timeline, from `start` for `seconds`."""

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
    cpu: float
    cpu_seconds: float
    loop_lag: Latency
    saturated: bool


@dataclass(frozen=True, kw_only=True)
class LevelResult:
    """The figures of one level of load. `breaches` are the thresholds that it did not meet."""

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


@dataclass(frozen=True)
class Capacity:
    """One search's answer. Unless `exact`, the server may hold more."""

    transport: str
    action: str
    sessions: int
    exact: bool
    gave_way: GaveWay | None
    slots: int | None = None
    """If refusals gave way, the most sessions that the server held when it was offered more."""


def latency_of(histogram: DDSketch) -> Latency:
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
    """The level's figures, before any threshold is applied."""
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
    good, among = measured.succeeded, episodes
    # Those that got in keep their slots, and may play many episodes in the time of one refusal.
    is_skewed = level.script.reuse_sockets and measured.refused
    if is_skewed and good * level.sessions > among * measured.peak:
        good, among = measured.peak, level.sessions
    seconds, lag = measured.seconds or math.inf, latency_of(measured.loop_lag)
    saturated = measured.cpu >= _BUSY_CPU or (lag.p95 or 0) >= _BUSY_LAG

    def failing(check: str | None) -> float | None:
        seen = measured.checked[check]
        return measured.check_failures[check] / seen if seen else None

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
        success_rate=good / among if episodes else None,
        error_rate=(among - good) / among if episodes else None,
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
        checks=[
            CheckCount(name, measured.checked[name], measured.check_failures[name], failing(name))
            for name in (check.name for check in level.script.checks)
        ],
        check_failure_rate=failing(None),
        stopped=measured.stopped,
    )


def _moments(measured: Measurement) -> list[Moment]:
    width, intervals = measured.timeline.width, list(measured.timeline.intervals)
    if len(intervals) > 1 and measured.seconds < (len(intervals) - 0.5) * width:
        # On its own, a sliver at the end would turn a handful of steps into a spike.
        intervals[-2:] = [intervals[-2].joined(intervals[-1])]
    return [
        Moment(
            start=index * width,
            seconds=width if index < len(intervals) - 1 else measured.seconds - index * width,
            steps=each.steps,
            succeeded=each.succeeded,
            refused=each.refused,
            failed=each.failed,
            open=each.open,
            slowest=each.slowest,
            median=each.median,
        )
        for index, each in enumerate(intervals)
    ]
