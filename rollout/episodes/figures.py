"""A mean in which some episodes are unknown, and how far those could move it."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum, auto
from fractions import Fraction
from typing import TypeAlias

from .episode import Episode
from .rules import (
    FINISHED,
    Scored,
    has_cost,
    has_failed,
    is_cut,
    is_forfeit,
    is_penalised,
    is_unpriced_forfeit,
    reaches,
)
from .tally import Sum

Range: TypeAlias = tuple[float, float]
KeyOf: TypeAlias = Callable[[Hashable], Hashable]
Number: TypeAlias = Callable[[float], float | Fraction]


class Standing(Enum):
    """How an episode counts in a mean."""

    SCORED = auto()
    UNPAID = auto()
    """The env gave no reward. That counts as 0, if any episode of the cell got one."""
    UNPRICED_FORFEIT = auto()
    """It counts with its score so far, unless a negative reward has been seen."""
    OPEN = auto()
    """The episode failed, so its score is unknown."""


@dataclass
class SeenScores:
    """The rewards that a cell has had so far, which decide how its earlier episodes count too."""

    lowest: float = 0.0
    highest: float = 1.0
    paid: bool = False
    unpaid: bool = False
    costs: bool = False
    """Whether any reward was negative, so that a policy could gain by forfeiting."""


class Mean:
    """The mean of a reward or a metric, kept as sums under keys such as tasks.

    `limits` are the lowest and highest possible values. By default they are those in `seen`.
    `number` is the type to sum in. Each episode counts by its `weight`, so that the forks of a tree
    bias nothing.
    """

    def __init__(
        self, seen: SeenScores, limits: Range | None = None, number: Number = float
    ) -> None:
        self.seen, self._limits, self._number = seen, limits, number
        self._sums: defaultdict[tuple[Standing, bool], defaultdict[Hashable, Sum]] = defaultdict(
            lambda: defaultdict(Sum)
        )

    def add(self, standing: Standing, episode: Episode, value: float, key: Hashable) -> None:
        self._sums[standing, episode.redrawn][key].add(self._number(value), episode.weight)
        if not self._limits:
            self.seen.lowest = min(self.seen.lowest, float(value))
            self.seen.highest = max(self.seen.highest, float(value))

    def add_reward(
        self, episode: Episode, value: float | None, failed: bool, key: Hashable
    ) -> Standing:
        """Add a value that is made from the env's rewards, and return its standing.

        One player's forfeit counts as one for all, since it also keeps the others from being paid.
        """
        if failed:
            standing = Standing.OPEN
        elif is_unpriced_forfeit(episode):
            standing = Standing.UNPRICED_FORFEIT
        else:
            standing = Standing.UNPAID if value is None else Standing.SCORED
        seen = self.seen
        seen.costs = seen.costs or has_cost(episode)
        seen.unpaid |= standing is Standing.UNPAID
        seen.paid |= value is not None and not (is_forfeit(episode) and value == 0)
        self.add(standing, episode, value or 0.0, key)
        return standing

    def includes(self, standing: Standing) -> bool:
        """Return whether episodes of this standing are in the mean."""
        return self._has_mean() and self._has_score(standing)

    def by_key(self, key_of: KeyOf | None = None) -> dict[Hashable, Sum]:
        """Return the sums of the episodes in the mean. `key_of` may merge several keys."""
        merged = self._merged(lambda standing, _: self.includes(standing), key_of)
        return {key: each for key, each in merged.items() if each.weight}

    @property
    def scored(self) -> int:
        return self._total(lambda standing, _: self.includes(standing)).count

    @property
    def value(self) -> float | None:
        scored = self._total(lambda standing, _: self.includes(standing))
        return scored.mean if scored.weight else None

    @property
    def unknown(self) -> int:
        """The number of episodes that have no score, or only that of a second try."""
        return self._total(self._is_unknown).count

    @property
    def unknown_weight(self) -> float:
        """How many episodes those stand for."""
        return self._total(self._is_unknown).weight

    def range(self, missing: float = 0) -> Range | None:
        """Return the mean with all unknown and `missing` episodes at the lowest and top score."""
        known = self._total(self._is_known)
        return self._range(known, self.unknown_weight + missing)

    def ranges(self, key_of: KeyOf | None = None) -> dict[Hashable, Range]:
        """Return the `range` under each key."""
        known, unknown = (self._merged(it, key_of) for it in (self._is_known, self._is_unknown))
        found = {key: self._range(known[key], unknown[key].weight) for key in {*known, *unknown}}
        return {key: each for key, each in found.items() if each}

    def _range(self, known: Sum, unknown: float) -> Range | None:
        if not (self._has_mean() and (count := known.weight + unknown)):
            return None
        if not unknown:
            return known.mean, known.mean
        low, high = self._limits or (self.seen.lowest, self.seen.highest)
        return (known.total + unknown * low) / count, (known.total + unknown * high) / count

    def _has_mean(self) -> bool:
        return self.seen.paid or not self.seen.unpaid

    def _has_score(self, standing: Standing) -> bool:
        return standing is not Standing.OPEN and not (
            standing is Standing.UNPRICED_FORFEIT and self.seen.costs
        )

    def _is_known(self, standing: Standing, redrawn: bool) -> bool:
        return not self._is_unknown(standing, redrawn)

    def _is_unknown(self, standing: Standing, redrawn: bool) -> bool:
        return not self._has_score(standing) or (redrawn and self._has_mean())

    def _merged(
        self, wanted: Callable[[Standing, bool], bool], key_of: KeyOf | None = None
    ) -> defaultdict[Hashable, Sum]:
        merged: defaultdict[Hashable, Sum] = defaultdict(Sum)
        for sums in (each for place, each in self._sums.items() if wanted(*place)):
            for key, each in sums.items():
                merged[key_of(key) if key_of else key].merge(each)
        return merged

    def _total(self, wanted: Callable[[Standing, bool], bool]) -> Sum:
        parts = [it for place, sums in self._sums.items() if wanted(*place) for it in sums.values()]
        totals = [each.total for each in parts]
        exact = totals and not isinstance(totals[0], float)
        count, weight = sum(each.count for each in parts), sum(each.weight for each in parts)
        return Sum(count, weight, sum(totals) if exact else math.fsum(totals))


@dataclass(frozen=True)
class Success:
    """The rule for a success: a reward of `at` or more, or that much of a `metric`."""

    at: float = 1.0
    metric: str | None = None

    def of(self, episode: Scored) -> bool | None:
        """Return whether the episode is a success, or `None` if that is unknown."""
        if self.metric is None:
            return None if has_failed(episode) else reaches(episode.reward or 0, self.at)
        ended = episode.outcome in FINISHED or is_penalised(episode)
        if self.metric in episode.score_errors or is_cut(episode) or not ended:
            return None
        return reaches(episode.metrics.get(self.metric), self.at)
