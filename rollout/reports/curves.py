"""A training job's learning curve."""

import math
from collections import defaultdict
from collections.abc import Iterable

from ..episodes.episode import Episode
from ..episodes.rules import is_left_out
from ..episodes.tally import Sum
from .results import Point

MOST_POINTS = 200


class CurveBuilder:
    """Sums rewards by policy version. No reward counts as 0, and a failure is left out."""

    def __init__(self) -> None:
        self._by_version: defaultdict[int, Sum] = defaultdict(Sum)
        self._by_group: defaultdict[int, Sum] = defaultdict(Sum)

    @property
    def over(self) -> str:
        return "policy version" if self._by_version else "group"

    def add(self, episode: Episode, version: int | None) -> None:
        if not is_left_out(episode):
            sums = self._by_group if version is None else self._by_version
            sums[episode.task_index if version is None else version].add(episode.reward or 0.0)

    def points(self) -> list[Point]:
        sums = sorted((self._by_version or self._by_group).items())
        return merged((Point(at, at, each.count, each.mean) for at, each in sums), MOST_POINTS)


def merged(points: Iterable[Point], most: int) -> list[Point]:
    """Join neighbouring points until there are no more than `most`."""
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
