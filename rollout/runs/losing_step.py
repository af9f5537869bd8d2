"""Finds the step that lost an episode, from counts of successes along it.

The chance of success is modelled as constant over runs of steps, with any number of change points
(a product partition model), and curves are drawn from the posterior. A posterior does not depend on
how the samples were allotted, so more can be taken wherever the answer is in doubt.

A step's fall is the chance before it, less the best chance at any later point. Its harm is that
fall times the share of the chance that it took, so that of two equal falls the fatal one counts for
more. The losing step did the most harm, if that is a large enough part of the curve's peak.
A drop is the chance before a step less that after it, whatever came later.
"""

import math
import random
from bisect import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

SURE = 0.95
"""The probability that a finding needs."""
UNLIKELY = 0.1
"""An episode whose chance stayed below this was never likely to succeed."""

_STANDS_OUT = 1 / 5  # of the peak
_CHANGE = 0.25  # the prior probability that the chance changes between two points
_PRIOR = 0.5  # Jeffreys' prior, for the chance over each run of steps
_DRAWS = 1000
_TAIL = 0.025


class Count(NamedTuple):
    """The successes and the misses of the episodes that went on from one point."""

    successes: int
    misses: int


@dataclass(frozen=True)
class Fit:
    """What the counts say. A fall is named by the index of the point before it."""

    losing: dict[int, float]
    """The probability that each fall is the losing one."""
    worst: dict[int, float]
    """The probability that each fall did the most harm, however little, likeliest first."""
    drops: dict[int, float]
    """The probability that each drop is a large part of the peak, likeliest first."""
    unlikely: float
    """The probability that the episode was never likely to succeed."""


def fit(counts: Sequence[Count], *, ends_in_miss: bool) -> Fit:
    """Fit the counts. `ends_in_miss` adds a last point whose chance is known to be 0."""
    losing, worst, drops, unlikely = Counter[int](), Counter[int](), Counter[int](), 0
    for curve in _posterior_curves(counts):
        chances = [*curve, 0.0] if ends_in_miss else curve
        peak, *best_later = list(accumulate(reversed(chances), max))[::-1]
        harms = list(map(_harm, chances, best_later))
        unlikely += peak < UNLIKELY
        least = _STANDS_OUT * peak if peak >= UNLIKELY else math.inf
        drops.update(at for at, (was, now) in enumerate(pairwise(chances)) if was - now >= least)
        if harm := max(harms, default=0):
            worst[index := harms.index(harm)] += 1
            losing[index] += harm >= least
    return Fit(_shares(losing), _shares(worst), _shares(drops), unlikely / _DRAWS)


def _harm(before: float, after: float) -> float:
    return (before - after) ** 2 / before if before > after else 0.0


def _shares(draws: Counter[int]) -> dict[int, float]:
    return {index: count / _DRAWS for index, count in draws.most_common()}


def _posterior_curves(counts: Sequence[Count]) -> Iterator[list[float]]:
    """Draw curves exactly: sum over the partitions forwards, then pick their runs backwards."""
    won, missed = ([0, *accumulate(each)] for each in zip(*counts, strict=True))

    def shape(start: int, end: int) -> tuple[float, float]:
        return won[end] - won[start] + _PRIOR, missed[end] - missed[start] + _PRIOR

    per_run = math.log(_CHANGE / (1 - _CHANGE)) - _log_beta(_PRIOR, _PRIOR)
    evidence, starts = [0.0], [list[float]()]
    for end in range(1, len(counts) + 1):
        logs = [evidence[at] + per_run + _log_beta(*shape(at, end)) for at in range(end)]
        top = max(logs)
        starts.append(weights := list(accumulate(math.exp(each - top) for each in logs)))
        evidence.append(top + math.log(weights[-1]))
    draw = random.Random(0)  # so that the same counts give the same finding
    for _ in range(_DRAWS):
        curve = [0.0] * (end := len(counts))
        while end:
            start = bisect(starts[end], draw.random() * starts[end][-1], hi=end - 1)
            curve[start:end] = [draw.betavariate(*shape(start, end))] * (end - start)
            end = start
        yield curve


def _log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)


def lowest_chance(successes: int, trials: int) -> float:
    """Return the lower end of the exact (Clopper-Pearson) 95% interval for a chance."""
    if not successes:
        return 0.0
    low, high = 0.0, successes / trials
    ways = -math.log(trials + 1) - _log_beta(successes + 1, trials - successes + 1)
    for _ in range(40):
        chance, tail = (low + high) / 2, 0.0
        term = math.exp(
            ways + successes * math.log(chance) + (trials - successes) * math.log1p(-chance)
        )
        for more in range(successes, trials + 1):
            tail += term
            term *= (trials - more) / (more + 1) * chance / (1 - chance)
            if term < 1e-15:
                break
        low, high = (chance, high) if tail < _TAIL else (low, chance)
    return low
