"""Episodes as a page lists them, and the tasks on which two policies disagree."""

from collections.abc import Iterable
from typing import NamedTuple

from .tally import CellTally
from .verdicts import is_a_tie, paired_tasks


class Entry(NamedTuple):
    tally: CellTally
    task_index: int
    sample: int
    task: bytes
    result: str
    reward: float | None
    position: int = 0
    """Where its line begins."""


class Disagreement(NamedTuple):
    episodes: tuple[Entry, Entry]
    means: tuple[float, float]


def cell_key(tally: CellTally, several: bool) -> str:
    """What an address knows a cell by. `several` is whether there is more than one directory."""
    return (
        (f"{tally.directory}:" * several + tally.cell.id).encode(errors="backslashreplace").decode()
    )


def episode_id(entry: Entry, several: bool) -> str:
    return f"{cell_key(entry.tally, several)}:{entry.task_index}.{entry.sample}"


def disagreements(a: CellTally, b: CellTally, entries: Iterable[Entry]) -> list[Disagreement]:
    """The widest first. Each has the best episode of the one ahead, and the other's worst."""
    tasks = dict(zip((a, b), paired_tasks(a, b), strict=True))
    scored: dict[CellTally, dict[bytes, list[Entry]]] = {a: {}, b: {}}
    for each in entries:
        if each.tally in scored and each.reward is not None:
            tally = each.tally
            key = each.task if tasks[tally] is tally.tasks else tally.as_given(each.task)
            scored[tally].setdefault(key, []).append(each)
    found = []
    for key, ours in scored[a].items():
        if theirs := scored[b].get(key):
            x, y = (tasks[each][key].total / tasks[each][key].scored for each in (a, b))
            if not is_a_tie(x, y):
                pair = _extreme(ours, x - y), _extreme(theirs, y - x)
                found.append(Disagreement(pair, (x, y)))
    found.sort(key=lambda it: (-abs(it.means[0] - it.means[1]), it.episodes[0].task_index))
    return found


def _extreme(entries: list[Entry], direction: float) -> Entry:
    return max(entries, key=lambda each: direction * (each.reward or 0))
