"""Counts how episodes ended, for progress, results, reports, doubts and trainers' metrics."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, TypeAlias

from rollout_transports.redaction import redacted_text

from .episode import Episode, add_counts, shared_steps
from .player_results import RESULTS, results_of, score_of
from .rules import (
    FINISHED,
    REWARD,
    error_text,
    failure_of,
    has_failed,
    is_forfeit,
    is_penalised,
    never_began,
)

Category: TypeAlias = Literal["failed", "no_steps", "forfeited", "unrewarded", "rewarded"]
"""Each episode is in the first of these that applies to it."""

_TOOL_FAULTS = ("execution_error", "timeout", "transport_error")  # other types are bad calls


@dataclass(slots=True)
class Sum:
    """How many values have been added, the sum of their weights, and their weighted total."""

    count: int = 0
    weight: float = 0
    total: float | Fraction = 0

    def add(self, value: float | Fraction, weight: float = 1) -> None:
        self.count += 1
        self.weight += 1 if weight == 1 else weight  # a whole number keeps a `Fraction` exact
        self.total += value if weight == 1 else value * weight

    def merge(self, other: "Sum") -> None:
        self.count += other.count
        self.weight += other.weight
        self.total += other.total

    @property
    def mean(self) -> float:
        return float(self.total / (self.weight or 1))


class Tally:
    """Running counts over finished episodes, in bounded memory."""

    def __init__(self) -> None:
        self.episodes = self.steps = 0
        self.forfeited = self.penalised = self.restarted = self.redrawn = 0
        self.tool_errors = 0
        """The tool calls that raised or timed out in the tool, as when its backend is down."""
        self.outcomes: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        """The episodes without a score, by outcome, or under "unscored" if the scorer failed."""
        self.rewards: defaultdict[Category, Sum] = defaultdict(Sum)
        """The episodes of each category and their rewards, with `None` counted as 0."""
        self.metric_names: dict[str, None] = {}
        self.means: defaultdict[str, Sum] = defaultdict(Sum)
        """What trainers log, with each leaf of a tree at its weight so that forks bias nothing."""
        self.score_errors: Counter[str] = Counter()
        self.first_score_errors: dict[str, str] = {}
        self.errors: dict[str, str] = {}
        """The first error of each outcome, of the "unscored", of a tool, and of each metric."""
        self.usage: dict[str, int] = {}
        self.judge_usage: dict[str, int] = {}
        self.requests: dict[str, int] = {}
        self.timing: dict[str, float] = {}
        self.untimed = 0
        """The episodes of older releases, which kept no times, requests or judges' tokens."""
        self.costs = Sum()
        """The episodes whose cost is known, and their dollars."""
        self.unpriced = 0
        """The episodes that may have cost something, though it is not known how much."""

    def count(self, episode: Episode) -> Category:
        """Add one episode to the counts, and return its category."""
        outcome, category = str(episode.outcome), _category_of(episode)
        self.episodes += 1
        self.steps += len(episode.steps) - shared_steps(episode)
        self.forfeited += is_forfeit(episode)
        self.penalised += is_penalised(episode)
        self.restarted += episode.attempts > 1
        self.redrawn += episode.redrawn
        self.outcomes[outcome] += 1
        self.rewards[category].add(episode.reward or 0, episode.weight)
        if category == "failed":
            self.failures[failure_of(episode)] += 1
        self.metric_names |= dict.fromkeys(episode.metrics)
        self._count_means(episode, category)
        self._count_tool_errors(episode)
        self._count_use(episode)
        if episode.error and outcome not in FINISHED and outcome not in self.errors:
            self.errors[outcome] = error_text(episode.error)
        for name, message in episode.score_errors.items():
            self.score_errors[name] += 1
            self.first_score_errors.setdefault(name, message)
            if name == REWARD or name in episode.metrics:
                key = "unscored" if name == REWARD else f"error of {name}"
                self.errors.setdefault(key, message)
        return category

    @property
    def failed(self) -> int:
        return self.failures.total()

    @property
    def completed(self) -> int:
        """The number of episodes that were played to their end."""
        return sum(self.outcomes[outcome] for outcome in FINISHED)

    @property
    def cost(self) -> float | None:
        """The dollars that all the episodes cost, or `None` unless all of that is known."""
        return total_cost([self])

    @property
    def known_cost(self) -> float | None:
        return round(float(self.costs.total), 10) if self.costs.count else None

    def total(self, name: Literal["judge_usage", "requests", "timing"]) -> dict[str, Any] | None:
        """Return one of the sums, or `None` if it is empty or some episodes lack it."""
        return None if self.untimed else dict(getattr(self, name)) or None

    def _count_means(self, episode: Episode, category: Category) -> None:
        means, weight = self.means, episode.weight
        if category not in ("failed", "no_steps"):
            means["episodes/reward"].add(episode.reward or 0, weight)
        means["episodes/steps"].add(len(episode.steps), weight)
        means["episodes/unfinished"].add(episode.outcome == "truncated", weight)
        for name, value in episode.metrics.items():
            if value is not None:
                means[f"metrics/{name}"].add(value, weight)
        if episode.game:
            self._count_players(episode)

    def _count_players(self, episode: Episode) -> None:
        means, weight, results = self.means, episode.weight, results_of(episode)
        for name, seat in episode.seats.items():
            for prefix in (f"players/{name}/", f"players/{name}/seat_{seat}/"):
                if (score := score_of(episode, name)) is not None:
                    means[prefix + "reward"].add(score, weight)
                for result in RESULTS if name in results else ():
                    means[prefix + result].add(results[name] == result, weight)

    def _count_use(self, episode: Episode) -> None:
        add_counts(self.timing, episode.timing)
        self.untimed += not episode.timing
        if episode.cost is not None:
            self.costs.add(episode.cost)
        if episode.requests or episode.usage or episode.costs.judges or episode.costs.model is None:
            add_counts(self.usage, episode.usage)
            add_counts(self.judge_usage, episode.judge_usage)
            add_counts(self.requests, episode.requests)
            self.unpriced += episode.cost is None

    def _count_tool_errors(self, episode: Episode) -> None:
        for step in episode.steps[shared_steps(episode) :]:
            error = _field(step.observation, "error")
            if error is not None and _field(error, "error_type") in _TOOL_FAULTS:
                self.tool_errors += 1
                if self.tool_errors == 1:
                    text = f"{_field(step.observation, 'tool_name')}: {_field(error, 'message')}"
                    self.errors["tool error"] = redacted_text(text[:4000])[:2000]


def total_cost(tallies: Sequence[Tally]) -> float | None:
    """Return the dollars of all these episodes, or `None` if any part of that is unknown."""
    if any(it.unpriced for it in tallies) or not any(it.costs.count for it in tallies):
        return None
    return round(float(sum(tally.costs.total for tally in tallies)), 10)


def training_metrics(tallies: Sequence[Tally]) -> dict[str, float]:
    """Return the means over all these tallies that trainers log. A mean of nothing is left out."""
    sums: defaultdict[str, Sum] = defaultdict(Sum)
    per_episode: dict[str, Any] = {}
    for tally in tallies:
        trained = [tally.rewards[name] for name in ("forfeited", "unrewarded", "rewarded")]
        for name, values in tally.means.items():
            sums[name].merge(values)
        totals = {
            "failed": tally.episodes - sum(rewards.count for rewards in trained),
            "restarted": tally.restarted,
            "tool_errors": tally.tool_errors,
        }
        for group, counts in (
            ("episodes/", totals),
            ("tokens/", tally.usage),
            ("tokens/judge_", tally.judge_usage),
            ("requests/", tally.requests),
            ("timing/", tally.timing),
        ):
            add_counts(per_episode, {group + name: count for name, count in counts.items()})
    episodes = sum(tally.episodes for tally in tallies)
    if (cost := total_cost(tallies)) is not None:
        per_episode["episodes/cost"] = cost
    for name, total in per_episode.items():
        sums[name] = Sum(episodes, episodes, total)
    return {name: values.mean for name, values in sums.items() if values.weight}


def _category_of(episode: Episode) -> Category:
    if has_failed(episode):
        return "failed"
    if never_began(episode):
        return "no_steps"
    if is_forfeit(episode):
        return "forfeited"
    return "unrewarded" if episode.reward is None else "rewarded"


def _field(value: Any, name: str) -> Any:
    """Read a field of a dict, or of an adapter's typed observation."""
    return value.get(name) if isinstance(value, dict) else getattr(value, name, None)
