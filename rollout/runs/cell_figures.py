"""The counts, means and doubts of one cell, which a run and its report compute alike."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..episodes.doubts import Doubt, DoubtFinder
from ..episodes.episode import Episode, Job
from ..episodes.figures import Figures, Standing, Success, share_score_limits
from ..store.format import Cell, Row
from ..store.rows import to_episode, to_job

SHARED_STATE = "shared_state"


class CellFigures(Figures):
    """The figures of a stored cell, with its doubts. The arguments are as for `Figures`."""

    def __init__(
        self,
        cell: Cell,
        success: Success,
        number: Callable[[float], Any] = float,
        whole: Figures | None = None,
    ) -> None:
        super().__init__(cell.settings, success, number, whole)
        self.cell = cell
        self.finder = DoubtFinder(self, cell.volatile, grouped=cell.samples > 1)
        self.finder.replies.trial = cell.trial
        self.doubts: list[Doubt] = []
        """Filled in by `find_doubts`."""

    def add(self, job: Job, episode: Episode, key: Hashable = None) -> Standing:
        """Count a finished episode under `key`, and return how it stands in the mean reward."""
        category = self.count(episode)
        if self._whole is None:  # a part of a cell has no doubts of its own
            self.finder.observe(job, episode, category)
        return self.add_to_means(episode, key)

    def add_row(self, row: Row) -> None:
        self.add(to_job(row), to_episode(row, with_turns=False))

    @property
    def missing(self) -> int:
        """The number of planned episodes that are still to be played."""
        return 0 if self._whole else max(self.cell.episodes - self.episodes, 0)


def find_doubts(cells: Sequence[CellFigures]) -> None:
    """Fill in each cell's `doubts`, using what other cells have shown of the same env and tasks."""
    comparable: defaultdict[tuple[str, str], list[Figures]] = defaultdict(list)
    for each in cells:
        comparable[each.cell.env, each.cell.reward_rule].append(each)
    for group in comparable.values():
        share_score_limits(group)
    for each in cells:
        peers = (other.finder for other in cells if _tasks_of(other.cell) == _tasks_of(each.cell))
        each.doubts = each.finder.find(peers)
        kinds = {doubt.kind for doubt in each.doubts}
        if each.cell.shared_state and SHARED_STATE not in kinds:
            each.doubts.insert(0, Doubt(kind=SHARED_STATE, message=each.cell.shared_state))
        if "failures" not in kinds and (gaps := each.metric_gaps()):
            name = max(gaps, key=gaps.__getitem__)
            message = (
                f"the metric {name} has no value for {gaps[name]:,} of {each.episodes:,} "
                f"episodes, and its mean leaves them out. `rollout report --success {name}` counts "
                "them as misses"
            )
            each.doubts.append(Doubt(kind="unrewarded", message=message))


def _tasks_of(cell: Cell) -> object:
    return cell.env, cell.tasks_sha256, cell.settings.get("reset")
