"""Figures for a trainer's log, each over the time since they were last read."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from ..episodes.episode import Episode
from ..episodes.rules import is_left_out
from ..episodes.tool_errors import tool_errors


class Meter:
    def __init__(self, parts: Iterable["Meter"] = ()) -> None:
        """It starts with all that the `parts` hold."""
        self.counts: Counter[str] = Counter()
        self._totals: defaultdict[str, float] = defaultdict(float)
        self._values: Counter[str] = Counter()
        for part in parts:
            self.counts.update(part.counts)
            self._values.update(part._values)
            for name, total in part._totals.items():
                self._totals[name] += total

    def average(self, name: str, value: float | None) -> None:
        if value is not None:
            self._totals[name] += value
            self._values[name] += 1

    def add(self, episode: Episode) -> None:
        self.counts["episodes/count"] += 1
        self.average("episodes/reward", None if is_left_out(episode) else episode.reward or 0)
        self.average("episodes/steps", len(episode.steps))
        self.average("episodes/failed", is_left_out(episode))
        self.average("episodes/unfinished", episode.outcome == "truncated")
        self.average("episodes/restarted", episode.attempts > 1)
        self.average("episodes/tool_errors", len(tool_errors(episode.steps)))
        for name, value in episode.metrics.items():
            self.average(f"metrics/{name}", value)

    def read(self) -> dict[str, float]:
        """A mean of nothing is left out, and a count that has been seen before is 0."""
        means = {name: total / self._values[name] for name, total in self._totals.items()}
        counts = {name: float(count) for name, count in self.counts.items()}
        self.counts = Counter(dict.fromkeys(counts, 0))
        self._totals.clear()
        self._values.clear()
        return means | counts
