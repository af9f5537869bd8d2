"""Metrics for a trainer's log, each over the time since they were last read."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from ..episodes.episode import Episode
from ..episodes.tally import Sum, Tally, training_metrics


class Meter:
    """Holds a tally of episodes, and any other `counts` and averages, until they are read.

    A meter that is made from `parts` starts with everything that those hold, and leaves them as
    they are.
    """

    def __init__(self, parts: Iterable["Meter"] = ()) -> None:
        self.counts: Counter[str] = Counter()
        self._averages: defaultdict[str, Sum] = defaultdict(Sum)
        self._tallies = [Tally()]
        for part in parts:
            self.counts.update(part.counts)
            self._tallies += part._tallies
            for name, values in part._averages.items():
                self._averages[name].add(values.total, values.count)

    def average(self, name: str, value: float) -> None:
        self._averages[name].add(value)

    def add(self, episode: Episode) -> None:
        self.counts["episodes/count"] += 1
        self._tallies[0].count(episode)

    def read(self) -> dict[str, float]:
        """Return the metrics and start again. A count that has been seen before is always there."""
        metrics = training_metrics(self._tallies)
        metrics |= {name: values.mean for name, values in self._averages.items()}
        metrics |= {name: float(count) for name, count in self.counts.items()}
        self.counts = Counter(dict.fromkeys(self.counts, 0))
        self._averages.clear()
        self._tallies = [Tally()]
        return metrics
