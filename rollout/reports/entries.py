"""Episodes as a page lists them, and the tasks on which two policies disagree."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from ..store.format import Row
from .cell_statistics import CellStatistics
from .comparisons import is_a_tie, paired_means, pairing
from .transcripts import clip
from .wording import compact


class Entry(NamedTuple):
    """One episode in a page's list. `task` is its `task_key`, and `result` its `result_of`."""

    stats: CellStatistics
    task_index: int
    sample: int
    task: bytes
    result: str
    reward: float | None
    position: int = 0
    """The offset of the episode's line in its file."""

    @property
    def id(self) -> str:
        return f"{self.stats.key}:{self.task_index}.{self.sample}"

    def heading(self, row: Row, longest: int) -> dict[str, Any]:
        """Return what the list shows of the episode, with texts cut to `longest` characters."""
        return {
            "id": self.id,
            "cell": self.stats.key,
            "task": clip(compact(row.whole_task), longest),
            "sample": row.sample,
            "result": self.result,
            "outcome": row.outcome,
            "reward": row.reward,
            "attempts": row.attempts,
            "seconds": round(row.seconds, 3),
            "error": clip(row.error or "", longest),
            "length": len(row.steps),
            "version": row.policy_version,
        }


class Disagreement(NamedTuple):
    """A task on which two cells' `means` differ, with an episode of each."""

    episodes: tuple[Entry, Entry]
    means: tuple[float, float]


def disagreements(
    a: CellStatistics, b: CellStatistics, entries: Iterable[Entry]
) -> list[Disagreement]:
    """Return the tasks on which two cells differ, with the largest difference first.

    Each has the best episode of the cell that is ahead, and the worst of the other.
    """
    keys_of, means = dict(zip((a, b), pairing(a, b), strict=True)), paired_means(a, b)
    scored: dict[CellStatistics, dict[Hashable, list[Entry]]] = {a: {}, b: {}}
    for each in entries:
        if each.stats in scored and (each.reward is not None or each.result == "unrewarded"):
            key_of = keys_of[each.stats]
            key = key_of(each.task) if key_of else each.task
            scored[each.stats].setdefault(key, []).append(each)
    found = []
    for key in scored[a].keys() & scored[b].keys() & means.keys():
        x, y = means[key]
        if not is_a_tie(x, y):
            pair = _extreme(scored[a][key], x - y), _extreme(scored[b][key], y - x)
            found.append(Disagreement(pair, (x, y)))
    found.sort(key=lambda it: (-abs(it.means[0] - it.means[1]), it.episodes[0].task_index))
    return found


def _extreme(entries: list[Entry], direction: float) -> Entry:
    return max(entries, key=lambda each: direction * (each.reward or 0))
