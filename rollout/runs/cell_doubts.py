"""The doubts of a run's cells, which a run and its report find in the same way."""

from collections.abc import Iterable

from ..episodes.doubts import Doubt, Doubts
from .format import Cell, Row
from .rows import to_episode, to_job

SHARED_STATE = "shared_state"


class CellDoubts(Doubts):
    def __init__(self, cell: Cell) -> None:
        super().__init__(cell.volatile, grouped=cell.samples > 1)
        self.cell = cell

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
