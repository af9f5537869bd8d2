"""Adds up and scales a batch's rewards as `GRPOTrainer` does, so that steps can have credit."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from rollout_transports.errors import UsageError

Scores = list[float | None]

_EPSILON = 1e-4  # trl adds it to each standard deviation


class BatchScores:
    """The `scores` of all ranks' rows, and the `scales` that their advantages are divided by.

    `table` has a row for each episode and a column for each reward function, with NaN for none.
    """

    def __init__(self, trainer: Any, table: Sequence[Sequence[float]]) -> None:
        self._trainer, size = trainer, trainer.num_generations
        refuse_infinite(each for row in table for each in row)
        columns = zip(*table, strict=True)
        self._columns = [[None if math.isnan(it) else it for it in each] for each in columns]
        if trainer.multi_objective_aggregation == "normalize_then_sum":
            self.scores = self._totals([_standardised(each, size) for each in self._columns])
            scaling = "batch"
        else:
            self.scores, scaling = self._totals(self._columns), trainer.scale_rewards
        self.scales = [
            scale
            for part in _parts(self.scores, size if scaling == "group" else len(table))
            for scale in [1.0 if scaling == "none" else _scale(part)] * len(part)
        ]

    def mean_rewards(self, weights: Sequence[float]) -> dict[str, list[float]]:
        """Return the means that trl logs, with each leaf at its weight. Names may be shared."""
        means = {"reward": [_mean(self._totals(self._columns), weights)]}
        for name, column in zip(self._trainer.reward_func_names, self._columns, strict=True):
            means.setdefault(f"rewards/{name}/mean", []).append(_mean(column, weights))
        return means

    def _totals(self, columns: Sequence[Scores]) -> Scores:
        weights, totals = self._trainer.reward_weights.tolist(), Scores()
        for row in zip(*columns, strict=True):
            terms = [it * weight for it, weight in zip(row, weights, strict=True) if it is not None]
            totals.append(sum(terms) if terms else None)
        return totals


def refuse_infinite(rewards: Iterable[float]) -> None:
    if any(map(math.isinf, rewards)):
        raise UsageError(
            "a reward function gave an infinite reward, from which no step's advantage can be "
            "found; return a finite number, or None"
        )


def _parts(scores: Scores, size: int) -> list[Scores]:
    return [scores[start : start + size] for start in range(0, len(scores), size)]


def _mean(scores: Scores, weights: Sequence[float]) -> float:
    known = [pair for pair in zip(scores, weights, strict=True) if pair[0] is not None]
    total = sum(weight for _, weight in known)
    return sum((it or 0) * weight for it, weight in known) / total if total else math.nan


def _scale(scores: Scores) -> float:
    known = [each for each in scores if each is not None]
    return (statistics.stdev(known) if len(known) > 1 else 0.0) + _EPSILON


def _standardised(column: Scores, size: int) -> Scores:
    found = Scores()
    for group in _parts(column, size):
        mean, scale = _mean(group, [1.0] * len(group)), _scale(group)
        found += [None if each is None else (each - mean) / scale for each in group]
    return found
