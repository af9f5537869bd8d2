"""Episodes as a page lists them, and the tasks on which two policies disagree."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from .tally import CellTally
from .verdicts import is_a_tie, paired_means, pairing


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
    keys_of, means = dict(zip((a, b), pairing(a, b), strict=True)), paired_means(a, b)
    scored: dict[CellTally, dict[Hashable, list[Entry]]] = {a: {}, b: {}}
    for each in entries:
        if each.tally in scored and (each.reward is not None or each.result == "unrewarded"):
            key_of = keys_of[each.tally]
            scored[each.tally].setdefault(key_of(each.task) if key_of else each.task, []).append(
                each
            )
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
