"""A training job's episodes, as a run directory."""

import itertools
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path

from rollout_transports.errors import UsageError

from ..episodes.episode import Episode, Job
from ..episodes.spending import Spending
from ..runs.code_sources import drop_changed_state, scorers_differ
from ..runs.resume import new_manifest, stored_manifest
from ..store.format import RETRIED, REWARD_RULE, Cell, Row
from ..store.masking import is_same_setting
from ..store.migration import drop_fingerprints
from ..store.reader import last_row, read_rows, read_spent
from ..store.rows import to_row
from ..store.writer import RunWriter

_RULE_SUFFIX = " (rule "
_keep_random = random.Random()  # not the global generator, which trainers seed


class Record:
    """Adds a training job's groups to the run directory `out`. Without one it keeps nothing.

    It opens when first needed. Groups are numbered in the order stored, as their `task_index`.
    """

    def __init__(self, out: str | PathLike[str] | None, keep: float) -> None:
        self.directory = None if out is None else Path(out)
        self.groups = 0
        """How many groups the directory holds, once it is open."""
        self._keep = keep
        self._stack = ExitStack()
        self._writer: RunWriter | None = None
        self._manifest_cells: dict[str, Cell] = {}
        self._versions: dict[str, int] = {}

    def open(self) -> None:
        """Lock the directory, and find where its rows end. It does nothing if already open."""
        if self._writer is not None or self.directory is None:
            return
        with ExitStack() as stack:
            writer = stack.enter_context(RunWriter(self.directory))
            old = stored_manifest(self.directory)
            if old and old.kind != "training":
                raise UsageError(
                    f"{self.directory} holds a {old.kind}; give training another directory"
                )
            self._manifest = old or new_manifest("training", [])
            writer.write_manifest(self._manifest)
            last, intact = last_row(self.directory)
            writer.start(intact)
            self.groups = 0 if last is None else last.task_index + 1
            self._writer, self._stack = writer, stack.pop_all()

    def keep_total(self, spending: Spending) -> None:
        """Count what earlier jobs spent in the open directory, and store what this one adds."""
        if self._writer and self.directory:
            spending.spent = max(spending.spent, read_spent(self.directory))
            spending.save = self._writer.note_spent

    def close(self) -> None:
        """Flush the rows, and unlock the directory."""
        self._writer = None
        self._stack.close()

    def add(self, cell: Cell, job: Job, group: Sequence[Episode], version: int | None) -> None:
        """Store a group, if it is drawn to be kept. The arguments are those of `rows_of`."""
        if self.draw_whether_kept():
            self.add_rows(cell, rows_of(cell, job, group, version))

    def draw_whether_kept(self) -> bool:
        """Draw whether the next group is to be stored."""
        return self.directory is not None and _keep_random.random() < self._keep

    def add_rows(self, cell: Cell, rows: Iterable[Row]) -> None:
        """Store the rows of one group under the next number."""
        self.open()
        assert self._writer is not None
        rows = list(rows)
        listed = self._manifest_cells.get(cell.id)
        if listed is None or cell.wire != listed.wire:
            listed = self._manifest_cells[cell.id] = self._add_to_manifest(cell, len(rows))
            self._writer.write_manifest(self._manifest)
        number, self.groups = self.groups, self.groups + 1
        for row in rows:
            row.cell, row.task_index = listed.id, number
            self._writer.append(row)

    def note_version(self, cell: Cell, version: int) -> None:
        """Note the version being played. If training has gone back, set aside the later rows."""
        before, self._versions[cell.id] = self._versions.get(cell.id), version
        if before is None or version < before:
            self.set_aside(
                lambda row: (
                    row.cell.partition(_RULE_SUFFIX)[0] == cell.id
                    and (row.policy_version or 0) >= version
                )
            )

    def set_aside(self, abandoned: Callable[[Row], bool]) -> None:
        """Move out the rows that were played by `abandoned` weights, so no version is in twice."""
        self.open()
        if self._writer is None or self.directory is None:
            return
        if count := sum(map(abandoned, read_rows(self.directory))):
            self._writer.set_aside(abandoned)
            self._writer.start(None)
            warnings.warn(
                f"{self.directory} held {count:,} episode(s) from after the point that training "
                f"goes on from; they are moved to {RETRIED}",
                stacklevel=1,
            )

    def _add_to_manifest(self, given: Cell, samples: int) -> Cell:
        """List a cell in the manifest. A changed rule of scoring gets a new cell and curve."""
        cells = {each.id: each for each in self._manifest.cells}
        cell = given.model_copy(update={"samples": samples}, deep=True)
        drop_changed_state(cell, {})  # a scorer may already have run, so any value may be state
        names = (f"{given.id}{_RULE_SUFFIX}{number})" for number in itertools.count(2))
        while (was := cells.get(cell.id)) and not _has_same_rule(was, cell):
            cell.id = next(names)
        self._manifest.cells = list((cells | {cell.id: cell}).values())
        return cell


def _has_same_rule(was: Cell, now: Cell) -> bool:
    drop_fingerprints(was)
    same = all(is_same_setting(was.settings.get(k), now.settings.get(k)) for k in REWARD_RULE)
    return same and not scorers_differ(was, now)


def rows_of(cell: Cell, job: Job, group: Iterable[Episode], version: int | None) -> Iterator[Row]:
    """Yield a group's rows, and note in the `cell` the wire that they were played in.

    `job` is that of any member. `version` stands in for an episode whose decisions name none.
    """
    for episode in group:
        cell.wire.update(episode.wire)
        row = to_row(cell.id, replace(job, sample=episode.sample), episode)
        decisions = [*(step.decision for step in episode.steps), episode.last_decision]
        named = (each.policy_version for each in (*decisions, *episode.turns) if each)
        oldest = min((each for each in named if each is not None), default=version)
        row.policy_version = None if oldest is None else int(oldest)
        row.deal = job.deal_number
        yield row
