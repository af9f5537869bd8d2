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
from ..runs.resume import new_manifest, stored_manifest
from ..runs.score_spec import drop_fingerprints
from ..runs.sources import forget_state, scorers_differ
from ..store.format import RETRIED, REWARD_RULE, Cell, Row
from ..store.masking import is_same_setting
from ..store.reader import last_row, read_rows
from ..store.rows import to_row
from ..store.writer import RunWriter

_RULE = " (rule "
_chance = random.Random()  # not the global generator, which trainers seed


class Record:
    """It opens when it is first needed, and adds to what is there. Without `out` it keeps nothing.

    Groups are numbered in the order stored, and that number is their rows' `task_index`.
    """

    def __init__(self, out: str | PathLike[str] | None, keep: float = 1.0) -> None:
        if not isinstance(out, str | PathLike | None):
            raise UsageError("out is the directory for the record; give its path")
        if not (isinstance(keep, int | float) and 0 < keep <= 1):
            raise UsageError(f"keep is {keep!r}; use a share of the groups, over 0 and up to 1")
        if out is None and keep < 1:
            raise UsageError("keep is the share of the groups that are stored, so it needs out")
        self.directory = None if out is None else Path(out)
        self.groups = 0
        """How many it holds, once it is open."""
        self._keep = keep
        self._stack = ExitStack()
        self._writer: RunWriter | None = None
        self._listed: dict[str, Cell] = {}
        self._versions: dict[str, int] = {}

    def open(self) -> None:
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

    def close(self) -> None:
        self._writer = None
        self._stack.close()

    def add(self, cell: Cell, job: Job, group: Sequence[Episode], version: int | None) -> None:
        """`job` is any member's. `version` is for an episode whose decisions name none."""
        if self.keeps_one():
            self.add_rows(cell, rows_of(cell, job, group, version))

    def keeps_one(self) -> bool:
        """Draws whether the next group is to be stored."""
        return self.directory is not None and _chance.random() < self._keep

    def add_rows(self, cell: Cell, rows: Iterable[Row]) -> None:
        self.open()
        assert self._writer is not None
        rows = list(rows)
        listed = self._listed.get(cell.id)
        if listed is None or cell.wire != listed.wire:
            listed = self._listed[cell.id] = self._list(cell, len(rows))
            self._writer.write_manifest(self._manifest)
        number, self.groups = self.groups, self.groups + 1
        for row in rows:
            row.cell, row.task_index = listed.id, number
            self._writer.append(row)

    def go_on_from(self, cell: Cell, version: int) -> None:
        """If the weights have gone back to this version, what was played since is set aside."""
        before, self._versions[cell.id] = self._versions.get(cell.id), version
        if before is None or version < before:
            self.set_aside(
                lambda row: (
                    row.cell.partition(_RULE)[0] == cell.id and (row.policy_version or 0) >= version
                )
            )

    def set_aside(self, abandoned: Callable[[Row], bool]) -> None:
        """So that the record is of one line of weights, and no version is in it twice."""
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

    def _list(self, given: Cell, samples: int) -> Cell:
        """Episodes that are scored by another rule get a cell, and so a curve, of their own."""
        cells = {each.id: each for each in self._manifest.cells}
        cell = given.model_copy(update={"samples": samples}, deep=True)
        forget_state(cell, {})  # a scorer may already have run, so any value may be state
        names = (f"{given.id}{_RULE}{number})" for number in itertools.count(2))
        while (was := cells.get(cell.id)) and not _has_same_rule(was, cell):
            cell.id = next(names)
        self._manifest.cells = list((cells | {cell.id: cell}).values())
        return cell


def _has_same_rule(was: Cell, now: Cell) -> bool:
    drop_fingerprints(was.settings)
    same = all(is_same_setting(was.settings.get(k), now.settings.get(k)) for k in REWARD_RULE)
    return same and not scorers_differ(was, now)


def rows_of(cell: Cell, job: Job, group: Iterable[Episode], version: int | None) -> Iterator[Row]:
    """The cell takes the wire that they were played in."""
    for episode in group:
        cell.wire.update(episode.wire)
        row = to_row(cell.id, replace(job, sample=episode.sample), episode)
        decisions = [*(step.decision for step in episode.steps), episode.last_decision]
        named = (each.policy_version for each in (*decisions, *episode.turns) if each)
        oldest = min((each for each in named if each is not None), default=version)
        row.policy_version = None if oldest is None else int(oldest)
        row.deal = job.deal_number
        yield row
