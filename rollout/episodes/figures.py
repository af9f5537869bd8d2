"""What each episode counts as in a mean, and how far the unknown ones could move it."""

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

MAX_UNKNOWN = 0.01

Range: TypeAlias = tuple[float, float]
KeyOf: TypeAlias = Callable[[Hashable], Hashable]

_IN_THE_ENV = (
    "raised or hung in the env: if the actions cause that, price it with --penalty, and after an "
    "outage use --retry-failed"
)
_REMEDIES = {
    "env_error": _IN_THE_ENV,
    "timeout": _IN_THE_ENV,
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


class Kind(Enum):
    SCORED = auto()
    UNPAID = auto()
    """It counts as 0, if any episode of its cell was paid."""
    QUIT = auto()
    """A forfeit with no price. It has its score so far, until a negative reward is seen."""
    OPEN = auto()


@dataclass(slots=True)
class Sum:
    count: int = 0
    total: Any = 0


@dataclass
class Seen:
    """What a cell has shown so far, which decides how its earlier episodes count too."""

    lowest: float = 0.0
    highest: float = 1.0
    paid: bool = False
    unpaid: bool = False
    costs: bool = False


class Mean:
    """One figure of a cell, summed under keys such as tasks. `limits` are those of a share."""

    def __init__(self, seen: Seen, limits: Range | None = None) -> None:
        self.seen, self._limits = seen, limits
        self._sums: defaultdict[tuple[Kind, bool], defaultdict[Hashable, Sum]] = defaultdict(
            lambda: defaultdict(Sum)
        )

    def add(self, kind: Kind, redrawn: bool, value: Any, key: Hashable) -> None:
        into = self._sums[kind, redrawn][key]
        into.count += 1
        into.total += value

    def counts(self, kind: Kind) -> bool:
        """Whether episodes of this kind are in the mean."""
        return self._exists() and self._has_score(kind)

    def by_key(self, key_of: KeyOf | None = None) -> dict[Hashable, Sum]:
        """The episodes that are in the mean. `key_of` may put several keys together."""
        return dict(self._merged(lambda kind, _: self.counts(kind), key_of))

    @property
    def scored(self) -> int:
        return self._whole(lambda kind, _: self.counts(kind)).count

    @property
    def value(self) -> float | None:
        whole = self._whole(lambda kind, _: self.counts(kind))
        return float(whole.total / whole.count) if whole.count else None

    @property
    def unknown(self) -> int:
        """How many episodes have no score, or that of a second try."""
        return self._whole(self._is_unknown).count

    def range(self, missing: int = 0) -> Range | None:
        """With every unknown episode, and `missing` more, at the lowest and the highest score."""
        known = self._whole(self._is_known)
        return self._range(known, self.unknown + missing)

    def ranges(self, key_of: KeyOf | None = None) -> dict[Hashable, Range]:
        known, unknown = (self._merged(it, key_of) for it in (self._is_known, self._is_unknown))
        found = {key: self._range(known[key], unknown[key].count) for key in {*known, *unknown}}
        return {key: each for key, each in found.items() if each}

    def _range(self, known: Sum, unknown: int) -> Range | None:
        if not (self._exists() and (count := known.count + unknown)):
            return None
        if not unknown:
            return (mean := float(known.total / count)), mean
        low, high = self._limits or (self.seen.lowest, self.seen.highest)
        return (known.total + unknown * low) / count, (known.total + unknown * high) / count

    def _exists(self) -> bool:
        return self.seen.paid or not self.seen.unpaid

    def _has_score(self, kind: Kind) -> bool:
        return kind is not Kind.OPEN and not (kind is Kind.QUIT and self.seen.costs)

    def _is_known(self, kind: Kind, redrawn: bool) -> bool:
        return not self._is_unknown(kind, redrawn)

    def _is_unknown(self, kind: Kind, redrawn: bool) -> bool:
        return not self._has_score(kind) or (redrawn and self._exists())

    def _merged(
        self, wanted: Callable[[Kind, bool], bool], key_of: KeyOf | None = None
    ) -> defaultdict[Hashable, Sum]:
        merged: defaultdict[Hashable, Sum] = defaultdict(Sum)
        for sums in (each for place, each in self._sums.items() if wanted(*place)):
            for key, each in sums.items():
                into = merged[key_of(key) if key_of else key]
                into.count += each.count
                into.total += each.total
        return merged

    def _whole(self, wanted: Callable[[Kind, bool], bool]) -> Sum:
        parts = [it for place, sums in self._sums.items() if wanted(*place) for it in sums.values()]
        totals = [each.total for each in parts]
        exact = totals and not isinstance(totals[0], float)
        return Sum(sum(each.count for each in parts), sum(totals) if exact else math.fsum(totals))


@dataclass(frozen=True)
class Success:
    """A success is a reward of `at` or more, or that much of a `metric`."""

    at: float = 1.0
    metric: str | None = None

    def of(self, episode: Scored) -> bool | None:
        """`None` if it cannot be told."""
        if self.metric is None:
            return None if has_failed(episode) else reaches(episode.reward or 0, self.at)
        ended = episode.outcome in FINISHED or is_penalised(episode)
        if self.metric in episode.score_errors or is_cut(episode) or not ended:
            return None
        return reaches(episode.metrics.get(self.metric), self.at)


class Figures:
    """The means of one cell, as runs and reports both take them.

    `settings` are the cell's. `number` is the type that is summed: with `Fraction`, the order of
    the episodes cannot matter. The figures of a part of a cell are given those of the `whole`.
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        success: Success,
        number: Callable[[float], Any] = float,
        whole: "Figures | None" = None,
    ) -> None:
        metrics = settings.get("metrics", {})
        self.reward: Mean = Mean(whole.reward.seen if whole else Seen())
        self.success = Mean(Seen() if success.metric else self.reward.seen, (0, 1))
        self.metrics: dict[str, Mean] = {}
        self._whole = whole
        for name in metrics:
            self._metric(name)
        self.episodes = self.failed = self.forfeited = self.played = 0
        self.null_rewards = 0
        """Steps that paid `null`, in episodes where other steps paid a number."""
        self._own = None if whole or "score" in settings else OwnScores()
        self._of_steps = {name for name, spec in metrics.items() if is_made_of_steps(spec)}
        self._success, self._number = success, number
        self._causes: Counter[str] = Counter()

    def add(self, episode: Episode, key: Hashable = None) -> Kind:
        kind = self._add(self.reward, episode, episode.reward, has_failed(episode), key)
        won = self._success.of(episode)
        told = kind if not self._success.metric else Kind.OPEN if won is None else Kind.SCORED
        self.success.add(told, episode.redrawn, int(bool(won)), key)
        for name in self.metrics | episode.metrics:
            mean, value = self._metric(name), episode.metrics.get(name)
            if name in self._of_steps:
                failed = name in episode.score_errors or name not in episode.metrics
                self._add(mean, episode, value, failed, key)
            else:
                self._note(mean, Kind.OPEN if value is None else Kind.SCORED, episode, value, key)
        if self._own:
            self._own.add(episode)
        self.episodes += 1
        self.failed += kind is Kind.OPEN
        self.forfeited += is_forfeit(episode)
        self.played += episode.outcome in FINISHED and not is_forfeit(episode)
        nulls = sum(step.reward is None for step in episode.steps)
        self.null_rewards += nulls if nulls < len(episode.steps) else 0
        if kind is Kind.OPEN:
            ended = "unscored" if episode.outcome in FINISHED else str(episode.outcome)
            self._causes["cut" if is_cut(episode) else ended] += 1
        self._causes["quit"] += kind is Kind.QUIT
        return kind

    @property
    def only_forfeits(self) -> bool:
        return bool(self.forfeited and not self.played)

    def metric_means(self) -> dict[str, float | None]:
        return {name: mean.value for name, mean in self.metrics.items()}

    def metric_gaps(self) -> dict[str, int]:
        """For each metric, how many more episodes are unknown in it than in the reward."""
        gaps = {name: mean.unknown - self.reward.unknown for name, mean in self.metrics.items()}
        return {name: gap for name, gap in gaps.items() if gap > MAX_UNKNOWN * self.episodes}

    def own_scores(self) -> dict[str, float]:
        """The env's final scores that say something else than the sum does."""
        means, summed = self._own.means() if self._own else {}, self.reward.value
        return {
            path: mean
            for path, mean in means.items()
            if summed is None or not math.isclose(mean, summed, abs_tol=1e-9)
        }

    def ranges(self) -> dict[str, Range | None]:
        """Each figure that a threshold can name."""
        failures = self.failed / self.episodes if self.episodes else None
        return {
            "mean": self.reward.range(),
            "success_rate": self.success.range(),
            "failure_rate": None if failures is None else (failures, failures),
            **{name: mean.range() for name, mean in self.metrics.items()},
        }

    def why_not_ok(self, max_unknown: float) -> str | None:
        """Why its mean is not to be relied on, and what mends that."""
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
            self.metrics[name] = Mean(self._whole._metric(name).seen if self._whole else Seen())
        return self.metrics[name]

    def _remedies(self, unknown: int) -> Iterator[str]:
        causes = Counter(self._causes)
        causes["quit"] *= self.reward.seen.costs
        causes["redrawn"] = unknown - causes.total()
        remedies: Counter[str] = Counter()
        for cause, count in causes.items():
            remedies[_REMEDIES[cause]] += count
        return (f"{count:,} {remedy}" for remedy, count in remedies.most_common() if count)

    def _add(
        self, mean: Mean, episode: Episode, value: float | None, failed: bool, key: Hashable
    ) -> Kind:
        """For a figure that is made of the env's rewards."""
        if failed:
            kind = Kind.OPEN
        elif is_unpriced_forfeit(episode):
            kind = Kind.QUIT
        else:
            kind = Kind.UNPAID if value is None else Kind.SCORED
        seen = mean.seen
        seen.costs = seen.costs or has_cost(episode)
        seen.unpaid |= kind is Kind.UNPAID
        seen.paid |= value is not None and not (is_forfeit(episode) and value == 0)
        self._note(mean, kind, episode, value, key)
        return kind

    def _note(
        self, mean: Mean, kind: Kind, episode: Episode, value: float | None, key: Hashable
    ) -> None:
        value = value or 0.0
        mean.seen.lowest = min(mean.seen.lowest, value)
        mean.seen.highest = max(mean.seen.highest, value)
        mean.add(kind, episode.redrawn, self._number(value), key)


def on_one_scale(cells: Iterable[Figures]) -> None:
    """Let cells that are compared know what the others have seen of the env's rewards.

    A policy that quits whenever it would lose may never have met a negative reward itself.
    """
    seen = [each.reward.seen for each in cells]
    lowest, highest = min(each.lowest for each in seen), max(each.highest for each in seen)
    costs = any(each.costs for each in seen)
    for each in seen:
        each.lowest, each.highest, each.costs = lowest, highest, costs


def checked_max_unknown(share: object) -> float:
    if not (isinstance(share, int | float) and 0 <= share <= 1):
        raise UsageError(f"max_unknown is {share!r}; use a share from 0 to 1")
    return share
