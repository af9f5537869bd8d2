"""One run directory, tallied as far as it has been written."""

from collections.abc import Callable
from pathlib import Path

from ..episodes.figures import Success
from ..runs.cell_doubts import CellDoubts
from ..runs.episode_set import EpisodeSet
from ..runs.format import Row
from ..runs.reader import read_lines, read_manifest
from ..runs.rows import to_episode, to_job
from .curves import CurveTally
from .tally import CellTally


class Reading:
    def __init__(self, directory: Path, success: Success, by: str | None) -> None:
        self.directory, self.manifest = directory, read_manifest(directory)
        self.cells = {
            cell.id: (CellTally(directory, cell, success, by), CellDoubts(cell))
            for cell in self.manifest.cells
        }
        for tally, _ in self.cells.values() if self.manifest.kind == "training" else ():
            tally.curve = CurveTally()
        self.position = 0
        """How many bytes of its rows have been read."""
        self._seen = EpisodeSet()

    def go_on(self, note: Callable[[CellTally, Row, int], None] = lambda *_: None) -> None:
        """Read the new rows. `note` is told of each, and of where its line begins."""
        for row, line in read_lines(self.directory, self.position):
            # A sweep that is being extended may have more cells than were listed.
            if row and row.cell in self.cells:
                tally, doubts = self.cells[row.cell]
                if self._seen.add(row.cell, row.task_index, row.sample):
                    tally.add(row, episode := to_episode(row, with_turns=False))
                    doubts.observe(to_job(row), episode)
                    note(tally, row, self.position)
            self.position += len(line)
