"""What one pass over a cell's rows keeps: a few numbers for each episode, and no transcript."""

import hashlib
import json
import re
from array import array
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollout_transports.errors import UsageError

from ..episodes.doubts import Doubt
from ..episodes.rules import (
    FINISHED,
    REWARD,
    failure_of,
    has_failed,
    is_forfeit,
    is_penalised,
    reaches,
)
from ..episodes.tool_errors import tool_errors
from ..runs.format import REWARD_RULE, Cell, Row
from ..runs.result import MetricMeans
from ..runs.tasks import seeded
from .curves import CurveTally
from .wording import compact

_LARGEST_REWARD = 1e100
_MOST_CAUSES = 20
_MOST_PARTS = 1000
_NO_VALUE = "(none)"
_NUMBERS = re.compile(r"\d+")


@dataclass(slots=True)
class TaskTally:
    scored: int = 0
    total: float = 0.0
    successes: int = 0


def task_key(task: dict[str, Any]) -> bytes:
    """Tasks are the same when their reset arguments are, wherever they stand in a file."""
    return hashlib.blake2b(json.dumps(task, sort_keys=True).encode(), digest_size=16).digest()


@dataclass(frozen=True)
class Success:
    at: float
    metric: str | None = None

    def of(self, row: Row) -> bool | None:
        """`None` if it cannot be told."""
        if self.metric is None:
            return None if row.reward is None else reaches(row.reward, self.at)
        if self.metric in row.score_errors or not (row.outcome in FINISHED or is_penalised(row)):
            return None
        return reaches(row.metrics.get(self.metric), self.at)


def result_of(row: Row, success: Success) -> str:
    """The one word for how an episode went."""
    if row.reward is None:
        return failure_of(row) if has_failed(row) else "unrewarded"
    if success.of(row):
        return "success"
    return "forfeited" if is_forfeit(row) else "miss"


class CellTally:
    def __init__(
        self, directory: Path, cell: Cell, success: Success, by: str | None = None
    ) -> None:
        self.directory = directory
        self.cell = cell
        self.success = success
        self.by = by
        self.doubts: list[Doubt] = []
        self.reach: dict[str, float] = {}
        """How far each doubt could move the mean."""
        self.parts: dict[str, CellTally] = {}
        self.columns: set[str] = set()
        self.metrics = MetricMeans(cell.settings.get("metrics", ()))
        self.metric_errors: dict[str, tuple[int, str]] = {}
        self.tasks: dict[bytes, TaskTally] = {}
        self.trials = {} if success.metric else self.tasks
        """The tasks again, counting the episodes whose success can be told."""
        self.rewards = array("d")
        self.seconds = array("d")
        self.outcomes: Counter[str] = Counter()
        self.results: Counter[str] = Counter()
        self.unscored: Counter[str] = Counter()
        self.causes: Counter[tuple[str, str]] = Counter()
        self.tokens: Counter[str] = Counter()
        self.steps = self.restarted = self.forfeited = self.tool_errors = 0
        self.unseeded = False
        self.latest_task = b""
        """The key of the latest row's task, which is slow to work out again."""
        self.curve: CurveTally | None = None
        """Only in training."""
        self._as_given: dict[bytes, bytes] = {}
        self._examples: dict[tuple[str, str], str] = {}

    @property
    def rule(self) -> str:
        """What made its rewards."""
        return compact([self.cell.settings.get(key) for key in REWARD_RULE])

    def add(self, row: Row) -> None:
        result, whole = result_of(row, self.success), row.whole_task
        key = self.latest_task = task_key(whole)
        self._add_metrics(row, key)
        if self.by is not None:
            self._part_for(whole, self.by).add(row)
        if self.curve is not None:
            self.curve.add(row)
        self.outcomes[row.outcome] += 1
        self.results[result] += 1
        self.restarted += row.attempts > 1
        self.tool_errors += len(tool_errors(row.steps))
        if row.tokens is not None:
            self.tokens.update(prompt=row.tokens.prompt, completion=row.tokens.completion)
        if row.reward is None:
            self.unscored[result] += 1
            self._note(result, row.score_errors.get(REWARD, row.error) or "the env gave no reward")
            return
        if abs(row.reward) > _LARGEST_REWARD:
            raise UsageError(
                f"{self.directory}: task {row.task_index} has the reward {row.reward:g}, and "
                f"statistics stop at ±{_LARGEST_REWARD:g}; fix the env, and delete that row"
            )
        if is_forfeit(row):
            self.forfeited += 1
            self._note("forfeited", row.error or "")
        elif row.outcome not in FINISHED:
            self._note("penalised", row.error or row.outcome)
        if (task := self.tasks.get(key)) is None:
            task = self.tasks[key] = TaskTally()
            self.unseeded |= "seed" not in row.task
            given = {name: value for name, value in whole.items() if name != "seed"}
            if self.cell.seeds_added and seeded(given, row.task_index) == whole:
                self._as_given[key] = task_key(given)
        task.scored += 1
        task.total += row.reward
        task.successes += result == "success"
        self.steps += len(row.steps)
        self.rewards.append(row.reward)
        self.seconds.append(row.seconds)

    def tasks_as_given(self) -> dict[bytes, TaskTally]:
        """`tasks`, without the seeds that the run added to them."""
        merged: dict[bytes, TaskTally] = {}
        for key, task in self.tasks.items():
            into = merged.setdefault(self.as_given(key), TaskTally())
            into.scored += task.scored
            into.total += task.total
        return merged

    def as_given(self, key: bytes) -> bytes:
        return self._as_given.get(key, key)

    def _add_metrics(self, row: Row, key: bytes) -> None:
        self.metrics.add(row.metrics)
        for name in row.score_errors.keys() & row.metrics.keys():
            count, first = self.metric_errors.get(name, (0, row.score_errors[name]))
            self.metric_errors[name] = count + 1, first
        if self.success.metric and (won := self.success.of(row)) is not None:
            trials = self.trials.setdefault(key, TaskTally())
            trials.scored += 1
            trials.successes += won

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
            self.parts[value] = CellTally(self.directory, self.cell, self.success)
        return self.parts[value]

    def _note(self, kind: str, message: str) -> None:
        """Messages that differ only in their numbers are one cause, shown by its first example."""
        shape = kind, _NUMBERS.sub("0", message[:300])
        if len(self._examples) < _MOST_CAUSES:
            self._examples.setdefault(shape, message[:300] + "…" * (len(message) > 300))
        self.causes[kind, self._examples.get(shape, "other messages")] += 1
