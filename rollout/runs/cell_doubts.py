"""The doubts of a run's cells, which a run and its report find in the same way."""

from collections import defaultdict
from collections.abc import Sequence

from ..episodes.doubts import Doubt, Doubts
from ..episodes.figures import Figures, on_one_scale
from ..store.format import Cell

SHARED_STATE = "shared_state"


class CellDoubts(Doubts):
    def __init__(self, cell: Cell, figures: Figures) -> None:
        super().__init__(cell.volatile, grouped=cell.samples > 1)
        self.cell, self.figures = cell, figures
        self.replies.trial = cell.trial

    def among(self, cells: Sequence["CellDoubts"]) -> list[Doubt]:
        """Another policy may have shown that the same tasks differ."""
        found = self.found(each for each in cells if each._tasks() == self._tasks())
        kinds = {each.kind for each in found}
        if self.cell.shared_state and SHARED_STATE not in kinds:
            found.insert(0, Doubt(kind=SHARED_STATE, message=self.cell.shared_state))
        if "failures" not in kinds and (gaps := self.figures.metric_gaps()):
            name = max(gaps, key=gaps.__getitem__)
            message = (
                f"the metric {name} has no value for {gaps[name]:,} of {self.figures.episodes:,} "
                f"episodes, and its mean leaves them out. `rollout report --success {name}` counts "
                "them as misses"
            )
            found.append(Doubt(kind="unrewarded", message=message))
        return found

    def _tasks(self) -> object:
        return self.cell.env, self.cell.tasks_sha256, self.cell.settings.get("reset")


def judge_together(cells: Sequence[CellDoubts]) -> list[list[Doubt]]:
    """Each cell's doubts. Cells of one env and one score are put on one scale first."""
    alike: defaultdict[tuple[str, str], list[Figures]] = defaultdict(list)
    for each in cells:
        alike[each.cell.env, each.cell.reward_rule].append(each.figures)
    for group in alike.values():
        on_one_scale(group)
    return [each.among(cells) for each in cells]
