"""Which thresholds a level that is still running has missed."""

from collections.abc import Iterable

from .results import LevelResult
from .thresholds import LATENCIES, Threshold

_ENOUGH = 100  # with fewer samples, one outlier would decide a p99


def missed_so_far(thresholds: Iterable[Threshold], level: LevelResult, playing: int) -> list[str]:
    """`playing` is the number of episodes that have been admitted, and have not ended."""
    return [
        breach
        for each in thresholds
        if _is_telling(each, level, playing) and (breach := each.breach(each.figure(level)))
    ]


def _is_telling(threshold: Threshold, level: LevelResult, playing: int) -> bool:
    if threshold.metric in LATENCIES:
        phase, figure = threshold.metric.split(".")
        samples: int = getattr(level, phase).count
        return samples >= (1 if figure == "max" and "<" in threshold.sign else _ENOUGH)
    if threshold.is_on_checks:
        counts = [it.episodes for it in level.checks if threshold.check in ("", it.name.lower())]
        return max(counts) >= _ENOUGH
    # Failures end sooner than successes, so the episodes in play are taken to succeed.
    bad = level.refused + level.failed + level.not_started
    episodes = bad + level.succeeded + playing
    share = bad if threshold.metric == "error_rate" else episodes - bad
    return episodes >= _ENOUGH and bool(threshold.breach(share / episodes))
