"""A training job's reward as it went on."""

import math
from collections import defaultdict
from collections.abc import Iterable

from ..episodes.rules import has_failed
from ..store.format import Row
from .results import Point

MOST_POINTS = 200


class CurveTally:
    """Rewards count as for a trainer: 0 if nothing was paid, and not at all if it failed."""

    def __init__(self) -> None:
        self._by_version: defaultdict[int, list[float]] = defaultdict(lambda: [0, 0.0])
        self._by_group: defaultdict[int, list[float]] = defaultdict(lambda: [0, 0.0])

    @property
    def over(self) -> str:
        return "policy version" if self._by_version else "group"

    def add(self, row: Row) -> None:
        if has_failed(row) or (row.first and row.first.get("done") and not row.steps):
            return
        version = row.policy_version
        sums = self._by_group[row.task_index] if version is None else self._by_version[version]
        sums[0] += 1
        sums[1] += row.reward or 0.0

    def points(self) -> list[Point]:
        sums = sorted((self._by_version or self._by_group).items())
        each = (Point(at, at, int(count), total / count) for at, (count, total) in sums)
        return merged(each, MOST_POINTS)


def merged(points: Iterable[Point], most: int) -> list[Point]:
    """Neighbours are joined until there are no more than `most`."""
    given = list(points)
    width = max(math.ceil(len(given) / most), 1)
    parts = (given[start : start + width] for start in range(0, len(given), width))
    return [
        Point(
            part[0].first,
            part[-1].last,
            episodes := sum(each.episodes for each in part),
            sum(each.mean * each.episodes for each in part) / episodes,
        )
        for part in parts
    ]
