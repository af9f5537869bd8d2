"""The means of a cell: how each episode counts, and how far the unknown ones could move them."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeAlias

from rollout_transports.errors import UsageError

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
from .score_fields import OwnScores
from .scoring import is_made_of_steps
from .tally import Sum, Tally

MAX_UNKNOWN = 0.01

Range: TypeAlias = tuple[float, float]
KeyOf: TypeAlias = Callable[[Hashable], Hashable]

_ENV_FAULT_REMEDY = (
    "raised or hung in the env: if the actions cause that, price it with --penalty, and after an "
    "outage use --retry-failed"
)
_REMEDIES = {
    "env_error": _ENV_FAULT_REMEDY,
    "timeout": _ENV_FAULT_REMEDY,
    "policy_error": (
        "failed in the policy or its provider: fix the error, or after an outage use --retry-failed"
    ),
    "lost": "were lost: host the env, or make it honour its seed so that it can be replayed",
    "unscored": "could not be scored: fix the score, and use `rollout rescore`",
    "cut": "reached the default limit on steps: set it with --max-steps, and run afresh",
    "quit": (
        "were forfeits on an env with negative rewards, where quitting would pay: price them with "
        "--forfeit-reward (forfeit_reward=)"
    ),
    "redrawn": (
        "were second tries, which favour the short and the lucky: remove the cause of the first "
        "failures (a seed that the env honours, a longer --model-timeout, a lower "
        "--model-concurrency), and run afresh"
    ),
}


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
    """

    def __init__(self, seen: SeenScores, limits: Range | None = None) -> None:
        self.seen, self._limits = seen, limits
        self._sums: defaultdict[tuple[Standing, bool], defaultdict[Hashable, Sum]] = defaultdict(
            lambda: defaultdict(Sum)
        )

    def add(self, standing: Standing, redrawn: bool, value: Any, key: Hashable) -> None:
        self._sums[standing, redrawn][key].add(value)

    def includes(self, standing: Standing) -> bool:
        """Return whether episodes of this standing are in the mean."""
        return self._has_mean() and self._has_score(standing)

    def by_key(self, key_of: KeyOf | None = None) -> dict[Hashable, Sum]:
        """Return the sums of the episodes in the mean. `key_of` may merge several keys."""
        return dict(self._merged(lambda standing, _: self.includes(standing), key_of))

    @property
    def scored(self) -> int:
        return self._total(lambda standing, _: self.includes(standing)).count

    @property
    def value(self) -> float | None:
        scored = self._total(lambda standing, _: self.includes(standing))
        return scored.mean if scored.count else None

    @property
    def unknown(self) -> int:
        """The number of episodes that have no score, or only that of a second try."""
        return self._total(self._is_unknown).count

    def range(self, missing: int = 0) -> Range | None:
        """Return the mean with all unknown and `missing` episodes at the lowest and top score."""
        known = self._total(self._is_known)
        return self._range(known, self.unknown + missing)

    def ranges(self, key_of: KeyOf | None = None) -> dict[Hashable, Range]:
        """Return the `range` under each key."""
        known, unknown = (self._merged(it, key_of) for it in (self._is_known, self._is_unknown))
        found = {key: self._range(known[key], unknown[key].count) for key in {*known, *unknown}}
        return {key: each for key, each in found.items() if each}

    def _range(self, known: Sum, unknown: int) -> Range | None:
        if not (self._has_mean() and (count := known.count + unknown)):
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
                merged[key_of(key) if key_of else key].add(each.total, each.count)
        return merged

    def _total(self, wanted: Callable[[Standing, bool], bool]) -> Sum:
        parts = [it for place, sums in self._sums.items() if wanted(*place) for it in sums.values()]
        totals = [each.total for each in parts]
        exact = totals and not isinstance(totals[0], float)
        return Sum(sum(each.count for each in parts), sum(totals) if exact else math.fsum(totals))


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


class Figures(Tally):
    """A tally that also keeps the means of the reward, the success rate and each metric.

    Args:
        settings: The cell's stored settings, which name its score and its metrics.
        success: What counts as a success.
        number: The type to sum in. With `Fraction`, the order of the episodes cannot matter.
        whole: The figures of the whole cell, if these are of a part of it.
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        success: Success,
        number: Callable[[float], Any] = float,
        whole: "Figures | None" = None,
    ) -> None:
        super().__init__()
        metrics = settings.get("metrics", {})
        self.reward: Mean = Mean(whole.reward.seen if whole else SeenScores())
        self.success = Mean(SeenScores() if success.metric else self.reward.seen, (0, 1))
        self.metrics: dict[str, Mean] = {}
        self._whole = whole
        for name in metrics:
            self._metric(name)
        self.null_rewards = 0
        """The steps that paid `null`, in episodes where other steps paid a number."""
        self._own = None if whole or "score" in settings else OwnScores()
        self._step_metrics = {name for name, spec in metrics.items() if is_made_of_steps(spec)}
        self._success, self._number = success, number
        self._cut = self._unpriced_forfeits = 0

    def add_to_means(self, episode: Episode, key: Hashable = None) -> Standing:
        """Add an episode to each mean, and return how it stands in the mean reward."""
        standing = self._add_reward(self.reward, episode, episode.reward, has_failed(episode), key)
        won = self._success.of(episode)
        by_metric = Standing.OPEN if won is None else Standing.SCORED
        as_success = by_metric if self._success.metric else standing
        self.success.add(as_success, episode.redrawn, int(bool(won)), key)
        for name in self.metrics | episode.metrics:
            mean, value = self._metric(name), episode.metrics.get(name)
            if name in self._step_metrics:
                failed = name in episode.score_errors or name not in episode.metrics
                self._add_reward(mean, episode, value, failed, key)
            else:
                self._add_value(
                    mean, Standing.OPEN if value is None else Standing.SCORED, episode, value, key
                )
        if self._own:
            self._own.add(episode)
        nulls = sum(step.reward is None for step in episode.steps)
        self.null_rewards += nulls if nulls < len(episode.steps) else 0
        self._cut += standing is Standing.OPEN and is_cut(episode)
        self._unpriced_forfeits += standing is Standing.UNPRICED_FORFEIT
        return standing

    @property
    def only_forfeits(self) -> bool:
        return 0 < self.forfeited == self.completed

    def metric_means(self) -> dict[str, float | None]:
        return {name: mean.value for name, mean in self.metrics.items()}

    def metric_gaps(self) -> dict[str, int]:
        """Return the metrics that are unknown far more often than the reward, and by how much."""
        gaps = {name: mean.unknown - self.reward.unknown for name, mean in self.metrics.items()}
        return {name: gap for name, gap in gaps.items() if gap > MAX_UNKNOWN * self.episodes}

    def own_scores(self) -> dict[str, float]:
        """Return the means of the env's own final scores, where they differ from the sum."""
        means, summed = self._own.means() if self._own else {}, self.reward.value
        return {
            path: mean
            for path, mean in means.items()
            if summed is None or not math.isclose(mean, summed, abs_tol=1e-9)
        }

    def ranges(self) -> dict[str, Range | None]:
        """Return the range of each figure that a threshold can name."""
        failures = self.failed / self.episodes if self.episodes else None
        return {
            "mean": self.reward.range(),
            "success_rate": self.success.range(),
            "failure_rate": None if failures is None else (failures, failures),
            **{name: mean.range() for name, mean in self.metrics.items()},
        }

    def why_not_ok(self, max_unknown: float) -> str | None:
        """Return why the mean cannot be relied on and how to fix that, or `None`."""
        if self.only_forfeits:
            return (
                f"{self.forfeited:,} of {self.episodes:,} episodes were forfeits, and the policy "
                "played none to its end. Fix its prompt or its actions. --forfeit-reward "
                "(forfeit_reward=) prices a forfeit, but forfeits alone are never ranked"
            )
        unknown = self.reward.unknown
        if not reaches(max_unknown * self.episodes, unknown):
            span = self.reward.range()
            so = f", so the mean is between {span[0]:.4g} and {span[1]:.4g}" if span else ""
            return (
                f"{unknown:,} of {self.episodes:,} episodes are unknown{so}. Of those, "
                f"{'; and '.join(self._remedies(unknown))}. The share that may be unknown is "
                f"{max_unknown * 100:g}%, and --max-unknown (max_unknown=) sets another"
            )
        return None

    def _metric(self, name: str) -> Mean:
        if name not in self.metrics:
            self.metrics[name] = Mean(
                self._whole._metric(name).seen if self._whole else SeenScores()
            )
        return self.metrics[name]

    def _remedies(self, unknown: int) -> Iterator[str]:
        causes = Counter(self.failures)
        causes.update(cut=self._cut, unscored=-self._cut)
        causes["quit"] = self._unpriced_forfeits if self.reward.seen.costs else 0
        causes["redrawn"] = unknown - causes.total()
        remedies: Counter[str] = Counter()
        for cause, count in causes.items():
            remedies[_REMEDIES[cause]] += count
        return (f"{count:,} {remedy}" for remedy, count in remedies.most_common() if count)

    def _add_reward(
        self, mean: Mean, episode: Episode, value: float | None, failed: bool, key: Hashable
    ) -> Standing:
        """Add a value that is made from the env's rewards, and return its standing."""
        if failed:
            standing = Standing.OPEN
        elif is_unpriced_forfeit(episode):
            standing = Standing.UNPRICED_FORFEIT
        else:
            standing = Standing.UNPAID if value is None else Standing.SCORED
        seen = mean.seen
        seen.costs = seen.costs or has_cost(episode)
        seen.unpaid |= standing is Standing.UNPAID
        seen.paid |= value is not None and not (is_forfeit(episode) and value == 0)
        self._add_value(mean, standing, episode, value, key)
        return standing

    def _add_value(
        self, mean: Mean, standing: Standing, episode: Episode, value: float | None, key: Hashable
    ) -> None:
        value = value or 0.0
        mean.seen.lowest = min(mean.seen.lowest, value)
        mean.seen.highest = max(mean.seen.highest, value)
        mean.add(standing, episode.redrawn, self._number(value), key)


def share_score_limits(cells: Iterable[Figures]) -> None:
    """Give cells that are compared the same lowest and highest score, and the same `costs`.

    A policy that forfeits whenever it would lose may never have met a negative reward itself.
    """
    seen = [each.reward.seen for each in cells]
    lowest, highest = min(each.lowest for each in seen), max(each.highest for each in seen)
    costs = any(each.costs for each in seen)
    for each in seen:
        each.lowest, each.highest, each.costs = lowest, highest, costs


def checked_max_unknown(share: object) -> float:
    """Return `share`, or raise `UsageError` if it is not a number from 0 to 1."""
    if not (isinstance(share, int | float) and 0 <= share <= 1):
        raise UsageError(f"max_unknown is {share!r}; use a share from 0 to 1")
    return share
