"""The doubts of a run's cells, which a run and its report find in the same way."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..episodes.doubts import Doubt, Doubts
from ..episodes.figures import Figures, on_one_scale
from .format import REWARD_RULE, Cell, Row
from .rows import to_episode, to_job

SHARED_STATE = "shared_state"


class CellDoubts(Doubts):
    def __init__(self, cell: Cell) -> None:
        super().__init__(cell.volatile, grouped=cell.samples > 1)
        self.cell, self.replies.trial = cell, cell.trial

    def add(self, row: Row) -> None:
        self.observe(to_job(row), to_episode(row, with_turns=False))

    def among(self, cells: Iterable["CellDoubts"]) -> list[Doubt]:
        """Another policy may have shown that the same tasks differ."""
        ours = self._tasks()
        found = self.found(each for each in cells if each._tasks() == ours)
        if self.cell.shared_state and all(each.kind != SHARED_STATE for each in found):
            found.insert(0, Doubt(kind=SHARED_STATE, message=self.cell.shared_state))
        return found

    def _tasks(self) -> object:
        return self.cell.env, self.cell.tasks_sha256, self.cell.settings.get("reset")


def judge_together(cells: Sequence[tuple[Figures, CellDoubts]]) -> list[list[Doubt]]:
    """Each cell's doubts. Cells of one env and one score are put on one scale first."""
    alike: defaultdict[str, list[Figures]] = defaultdict(list)
    for figures, doubts in cells:
        alike[repr([doubts.cell.env, *map(doubts.cell.settings.get, REWARD_RULE)])].append(figures)
    for group in alike.values():
        on_one_scale(group)
    everyone = [doubts for _, doubts in cells]
    return [_with_metric_gaps(doubts.among(everyone), figures) for figures, doubts in cells]


def _with_metric_gaps(found: list[Doubt], figures: Figures) -> list[Doubt]:
    if any(each.kind == "failures" for each in found) or not (gaps := figures.metric_gaps()):
        return found
    name = max(gaps, key=gaps.__getitem__)
    message = (
        f"the metric {name} has no value for {gaps[name]:,} of {figures.episodes:,} episodes, and "
        f"its mean leaves them out. `rollout report --success {name}` counts them as misses"
    )
    return [*found, Doubt(kind="unrewarded", message=message)]
