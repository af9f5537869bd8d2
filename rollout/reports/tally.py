"""What one pass over a cell's rows keeps: a few numbers for each episode, and no transcript."""

import hashlib
import json
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollout_transports.errors import UsageError

from ..episodes.episode import Episode
from ..episodes.figures import Figures, Standing, Success
from ..episodes.rules import FINISHED, REWARD, failure_of, has_failed, is_forfeit
from ..episodes.tally import Sum
from ..runs.cell_figures import CellFigures
from ..store.episode_set import EpisodeSet
from ..store.format import Cell, Row
from ..store.reader import read_lines, read_manifest
from ..store.rows import to_episode, to_job
from ..tasks.task_set import seeded
from .curves import CurveTally
from .wording import compact

_LARGEST_REWARD = 1e100
_MOST_CAUSES = 20
_MOST_PARTS = 1000
_NO_VALUE = "(none)"
_NUMBERS = re.compile(r"\d+")


@dataclass
class Episodes:
    """The rewards and the times of some episodes, and the total of their steps."""

    rewards: "array[float]" = field(default_factory=lambda: array("d"))
    seconds: "array[float]" = field(default_factory=lambda: array("d"))
    steps: int = 0


def task_key(task: dict[str, Any]) -> bytes:
    """Tasks are the same when their reset arguments are, wherever they stand in a file."""
    return hashlib.blake2b(json.dumps(task, sort_keys=True).encode(), digest_size=16).digest()


def result_of(row: Row, success: Success) -> str:
    """The one word for how an episode went."""
    if row.reward is None:
        return failure_of(row) if has_failed(row) else "unrewarded"
    if success.of(row):
        return "success"
    return "forfeited" if is_forfeit(row) else "miss"


class CellTally:
    """`key` is what a page's address knows the cell by. A part of a cell is given the `whole`."""

    def __init__(self, reading: "Reading", cell: Cell, whole: Figures | None = None) -> None:
        self.cell, self.directory, self.success = cell, reading.directory, reading.success
        self.key = (reading.prefix + cell.id).encode(errors="backslashreplace").decode()
        self.figures = CellFigures(cell, reading.success, whole=whole)
        self.tasks: dict[Hashable, Sum] = {}
        """With `scored`, the episodes that are in the mean. `settle` works them out."""
        self.scored = Episodes()
        self.parts: dict[str, CellTally] = {}
        self.columns: set[str] = set()
        self.results: Counter[str] = Counter()
        self.tokens: Counter[str] = Counter()
        self.unseeded = False
        self.latest_task = b""
        """The key of the latest row's task, which is slow to work out again."""
        self.curve = CurveTally() if reading.manifest.kind == "training" else None
        self._reading, self._by = reading, None if whole else reading.by
        self._by_standing: defaultdict[Standing, Episodes] = defaultdict(Episodes)
        self._causes: Counter[tuple[str, str]] = Counter()
        self._as_given: dict[Hashable, Hashable] = {}
        self._examples: dict[tuple[str, str], str] = {}

    @property
    def unscored(self) -> Counter[str]:
        """The episodes that are not in the mean, by cause."""
        causes = {
            Standing.UNPAID: "unrewarded",
            Standing.UNPRICED_FORFEIT: "forfeited",
            Standing.SCORED: "forfeited",
        }
        unscored = Counter(self.figures.failures)
        for kind, episodes in self._by_standing.items():
            if kind in causes and not self.figures.reward.includes(kind):
                unscored[causes[kind]] += len(episodes.rewards)
        return unscored

    @property
    def causes(self) -> dict[tuple[str, str], int]:
        """How many episodes went wrong in each way, by its kind and its message."""
        paid = self.figures.reward.includes(Standing.UNPAID)
        return {it: n for it, n in self._causes.items() if not (paid and it[0] == "unrewarded")}

    def add(self, row: Row, episode: Episode) -> None:
        """`episode` is the row's."""
        if row.reward is not None and abs(row.reward) > _LARGEST_REWARD:
            raise UsageError(
                f"{self.directory}: task {row.task_index} has the reward {row.reward:g}, and "
                f"statistics stop at ±{_LARGEST_REWARD:g}; fix the env, and delete that row"
            )
        result, whole = result_of(row, self.success), row.whole_task
        key = self.latest_task = task_key(whole)
        episodes = self._by_standing[self.figures.add(to_job(row), episode, key)]
        episodes.rewards.append(row.reward or 0)
        episodes.seconds.append(row.seconds)
        episodes.steps += len(row.steps)
        if self._by is not None:
            self._part_for(whole, self._by).add(row, episode)
        if self.curve is not None:
            self.curve.add(row)
        self.results[result] += 1
        if row.tokens is not None:
            self.tokens.update(prompt=row.tokens.prompt, completion=row.tokens.completion)
        if row.reward is None:
            self._note(result, row.score_errors.get(REWARD, row.error) or "the env gave no reward")
        elif is_forfeit(row):
            self._note("forfeited", row.error or "")
        elif row.outcome not in FINISHED:
            self._note("penalised", row.error or row.outcome)
        self.unseeded |= "seed" not in row.task
        if self.cell.seeds_added and key not in self._as_given:
            given = {name: value for name, value in whole.items() if name != "seed"}
            if seeded(given, row.task_index) == whole:
                self._as_given[key] = task_key(given)

    def settle(self) -> None:
        """Find the episodes that are in the mean, which any later row of its env may change."""
        self.tasks, self.scored = self.figures.reward.by_key(), Episodes()
        for kind, episodes in self._by_standing.items():
            if self.figures.reward.includes(kind):
                self.scored.rewards += episodes.rewards
                self.scored.seconds += episodes.seconds
                self.scored.steps += episodes.steps
        for part in self.parts.values():
            part.settle()

    def as_given(self, key: Hashable) -> Hashable:
        """A task's key without the seed that the run added to it."""
        return self._as_given.get(key, key)

    def _part_for(self, task: dict[str, Any], column: str) -> "CellTally":
        if len(self.columns) < _MOST_PARTS or column in task:
            self.columns.update(task)
        value = _NO_VALUE if task.get(column) in (None, "") else compact(task[column])
        if value not in self.parts:
            if len(self.parts) == _MOST_PARTS:
                raise UsageError(
                    f"{column} has over {_MOST_PARTS:,} values; choose a column with fewer, or "
                    "see each episode with --episodes-csv"
                )
            self.parts[value] = CellTally(self._reading, self.cell, whole=self.figures)
        return self.parts[value]

    def _note(self, kind: str, message: str) -> None:
        """Messages that differ only in their numbers are one cause, shown by its first example."""
        shape = kind, _NUMBERS.sub("0", message[:300])
        if len(self._examples) < _MOST_CAUSES:
            self._examples.setdefault(shape, message[:300] + "…" * (len(message) > 300))
        self._causes[kind, self._examples.get(shape, "other messages")] += 1


class Reading:
    """One run directory, tallied as far as it has been written. `several` are read side by side."""

    def __init__(self, directory: Path, success: Success, by: str | None, several: bool) -> None:
        self.directory, self.manifest = directory, read_manifest(directory)
        self.success, self.by = success, by
        self.prefix = f"{directory}:" if several else ""
        self.cells = {cell.id: CellTally(self, cell) for cell in self.manifest.cells}
        self.position = 0
        """How many bytes of its rows have been read."""
        self._seen = EpisodeSet()

    def go_on(self, note: Callable[[CellTally, Row, int], None] = lambda *_: None) -> None:
        """Read the new rows. `note` is told of each, and of where its line begins."""
        for row, line in read_lines(self.directory, self.position):
            # A sweep that is being extended may have more cells than were listed.
            tally = self.cells.get(row.cell) if row else None
            if row and tally and self._seen.add(row.cell, row.task_index, row.sample):
                tally.add(row, to_episode(row, with_turns=False))
                note(tally, row, self.position)
            self.position += len(line)


Tallies = dict[tuple[str, str], CellTally]
"""Those behind a report's cells, in their order, by env and label."""
