"""Reads run directories for a report, keeping a few numbers for each episode and no transcript."""

import hashlib
import json
import math
import re
import statistics
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

from rollout_transports.errors import UsageError

from ..episodes.episode import Episode
from ..episodes.figures import Mean, Standing, Success
from ..episodes.group_scoring import OWN_SCORE
from ..episodes.rules import FINISHED, REWARD, failure_of, has_failed, is_forfeit, training_reward
from ..episodes.tally import Sum
from ..runs.cell_figures import CellFigures
from ..store.format import Cell, Row
from ..store.reader import EpisodeSet, read_lines, read_manifest
from ..store.rows import to_episode, to_job
from ..tasks.task_set import with_task_seed
from .results import Point
from .wording import compact

_LARGEST_REWARD = 1e100
_MAX_CAUSES = 20
_MAX_PARTS = 1000
_NO_VALUE = "(none)"
_NUMBERS = re.compile(r"\d+")
_MAX_POINTS = 200


def task_key(task: dict[str, Any]) -> bytes:
    """Return a key that is equal for tasks with equal arguments, whatever their index."""
    return hashlib.blake2b(json.dumps(task, sort_keys=True).encode(), digest_size=16).digest()


def result_of(row: Row, success: Success) -> str:
    """Return one word for how an episode went, such as "success", "miss" or "timeout"."""
    if row.reward is None:
        return failure_of(row) if has_failed(row) else "unrewarded"
    if success.of(row):
        return "success"
    return "forfeited" if is_forfeit(row) else "miss"


class CellStatistics(CellFigures):
    """A cell's figures, with the tasks, times and error messages that only a report needs.

    `key` names the cell in a page's address.
    """

    def __init__(self, reader: "RunReader", cell: Cell, whole: CellFigures | None = None) -> None:
        super().__init__(cell, reader.success, whole=whole)
        self.directory = reader.directory
        self.key = (reader.prefix + cell.id).encode(errors="backslashreplace").decode()
        self.tasks: dict[Hashable, Sum] = {}
        """The episodes that are in the mean, by task. It is filled in once all cells are read."""
        self.parts: dict[str, CellStatistics] = {}
        self.columns: set[str] = set()
        self.results: Counter[str] = Counter()
        self.unseeded = False
        self.latest_task = b""
        """The key of the latest row's task, which is slow to work out again."""
        is_training = reader.manifest.kind == "training"
        self.curve = CurveBuilder(OWN_SCORE if self.is_relative else None) if is_training else None
        self.independent = Mean(self.success.seen, (0, 1), int) if is_training else self.success
        """The successes of the episodes that are independent samples of their tasks."""
        self._reader, self._by = reader, None if whole else reader.by
        self._standings: list[Standing] = []
        self._values = {name: array("d") for name in ("reward", "seconds", "steps", "weight")}
        self._causes: Counter[tuple[str, str]] = Counter()
        self._unseeded_keys: dict[Hashable, Hashable] = {}
        self._examples: dict[tuple[str, str], str] = {}

    @property
    def unscored(self) -> Counter[str]:
        """The episodes that are not in the mean, by cause."""
        unscored = Counter(self.failures)
        for standing, count in Counter(self._standings).items():
            if standing is not Standing.OPEN and not self.reward.includes(standing):
                unscored["unrewarded" if standing is Standing.UNPAID else "forfeited"] += count
        return unscored

    @property
    def causes(self) -> dict[tuple[str, str], int]:
        """The number of episodes that went wrong in each way, by kind and message."""
        paid = self.reward.includes(Standing.UNPAID)
        return {it: n for it, n in self._causes.items() if not (paid and it[0] == "unrewarded")}

    def add_row(self, row: Row) -> None:
        if row.reward is not None and abs(row.reward) > _LARGEST_REWARD:
            raise UsageError(
                f"{self.directory}: task {row.task_index} has the reward {row.reward:g}, and "
                f"statistics stop at ±{_LARGEST_REWARD:g}; fix the env, and delete that row"
            )
        result, whole = result_of(row, self.success_rule), row.whole_task
        key = self.latest_task = task_key(whole)
        episode = to_episode(row, with_turns=False)
        self._standings.append(standing := self.add(to_job(row), episode, key))
        # A root with no weight was played only because another ended early.
        is_independent = self.curve is None or (not row.branched_from and episode.weight > 0)
        if is_independent and self.independent is not self.success:
            self.add_success(self.independent, replace(episode, weight=1), standing, key)
        self._values["reward"].append(row.reward or 0)
        self._values["weight"].append(episode.weight)
        self._values["seconds"].append(row.seconds if is_independent else math.nan)
        self._values["steps"].append(len(row.steps))
        if self._by is not None:
            self._part_for(whole, self._by).add_row(row)
        if self.curve is not None:
            self.curve.add(episode, row.policy_version)
        self.results[result] += 1
        if row.reward is None:
            message = row.score_errors.get(REWARD, row.error)
            self._count_cause(result, message or "the env gave no reward")
        elif is_forfeit(row):
            self._count_cause("forfeited", row.error or "")
        elif row.outcome not in FINISHED:
            self._count_cause("penalised", row.error or row.outcome)
        self.unseeded |= "seed" not in row.task
        if self.cell.seeds_added and key not in self._unseeded_keys:
            given = {name: value for name, value in whole.items() if name != "seed"}
            if with_task_seed(given, row.task_index) == whole:
                self._unseeded_keys[key] = task_key(given)

    def scored(self, name: str) -> list[float]:
        """Return the "reward", "seconds", "steps" or "weight" of each episode in the mean.

        The seconds are only those of independent episodes, since a branch's begin at its fork.
        """
        included = set(filter(self.reward.includes, Standing))
        weighed = zip(self._standings, self._values["weight"], strict=True)
        values = compress(self._values[name], (it in included and w for it, w in weighed))
        return [each for each in values if not math.isnan(each)]

    def unseeded_key(self, key: Hashable) -> Hashable:
        """Return a task's key without the seed that the run added to it."""
        return self._unseeded_keys.get(key, key)

    def _part_for(self, task: dict[str, Any], column: str) -> "CellStatistics":
        if len(self.columns) < _MAX_PARTS or column in task:
            self.columns.update(task)
        value = _NO_VALUE if task.get(column) in (None, "") else compact(task[column])
        if value not in self.parts:
            if len(self.parts) == _MAX_PARTS:
                raise UsageError(
                    f"{column} has over {_MAX_PARTS:,} values; choose a column with fewer, or "
                    "see each episode with --episodes-csv"
                )
            self.parts[value] = CellStatistics(self._reader, self.cell, whole=self)
        return self.parts[value]

    def _count_cause(self, kind: str, message: str) -> None:
        """Count a cause of failure. Messages that differ only in their numbers are one cause."""
        shape = kind, _NUMBERS.sub("0", message[:300])
        if len(self._examples) < _MAX_CAUSES:
            self._examples.setdefault(shape, message[:300] + "…" * (len(message) > 300))
        self._causes[kind, self._examples.get(shape, "other messages")] += 1


class RunReader:
    """Reads one run directory, as far as it is written. `several` says that others are read too."""

    def __init__(self, directory: Path, success: Success, by: str | None, several: bool) -> None:
        self.directory, self.manifest = directory, read_manifest(directory)
        self.success, self.by = success, by
        self.prefix = f"{directory}:" if several else ""
        self.cells = {cell.id: CellStatistics(self, cell) for cell in self.manifest.cells}
        self.position = 0
        """The number of bytes of `episodes.jsonl` that have been read."""
        self._seen = EpisodeSet()

    def read_new_rows(
        self, on_row: Callable[[CellStatistics, Row, int], None] = lambda *_: None
    ) -> None:
        """Read the new rows. `on_row` is called with each, and with the offset of its line."""
        for row, line in read_lines(self.directory, self.position, self._seen):
            # A sweep that is being extended may have more cells than were listed.
            if row and (stats := self.cells.get(row.cell)):
                stats.add_row(row)
                on_row(stats, row, self.position)
            self.position += len(line)


StatisticsByLabel = dict[tuple[str, str], CellStatistics]
"""The statistics behind a report's cells, in their order, by env and label."""


class CurveBuilder:
    """Sums rewards, or a `metric`, by policy version. No reward is 0, and a failure is left out."""

    def __init__(self, metric: str | None = None) -> None:
        self.metric = metric
        self._by_version: defaultdict[int, Sum] = defaultdict(Sum)
        self._by_group: defaultdict[int, Sum] = defaultdict(Sum)

    @property
    def over(self) -> str:
        return "policy version" if self._by_version else "group"

    def add(self, episode: Episode, version: int | None) -> None:
        reward = None if training_reward(episode) is None else episode.reward or 0.0
        value = episode.metrics.get(self.metric) if self.metric else reward
        if value is not None:
            sums = self._by_group if version is None else self._by_version
            sums[episode.task_index if version is None else version].add(value, episode.weight)

    def points(self) -> list[Point]:
        sums = sorted((self._by_version or self._by_group).items())
        points = [Point(at, at, it.count, it.mean, it.weight) for at, it in sums if it.weight]
        return merge_points(points, _MAX_POINTS)


def merge_points(points: list[Point], most: int) -> list[Point]:
    """Join neighbouring points until there are no more than `most`."""
    width = max(math.ceil(len(points) / most), 1)
    parts = (points[start : start + width] for start in range(0, len(points), width))
    return [
        Point(
            part[0].first,
            part[-1].last,
            sum(each.episodes for each in part),
            statistics.fmean([each.mean for each in part], weights := [it.weight for it in part]),
            sum(weights),
        )
        for part in parts
    ]
