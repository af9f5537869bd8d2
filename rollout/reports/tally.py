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

from ..episodes.scoring import FINISHED, has_failed
from ..runs.format import Cell, Row
from ..runs.tasks import seeded

_LARGEST_REWARD = 1e100
_MOST_CAUSES = 20
_NUMBERS = re.compile(r"\d+")


@dataclass(slots=True)
class TaskTally:
    scored: int = 0
    total: float = 0.0
    successes: int = 0


def task_key(task: dict[str, Any]) -> bytes:
    """Tasks are the same when their reset arguments are, wherever they stand in a file."""
    return hashlib.blake2b(json.dumps(task, sort_keys=True).encode(), digest_size=16).digest()


def forfeited(row: Row) -> bool:
    """Whether it ended on a turn of the policy's that made no step."""
    return row.outcome == "truncated" and row.last_decision is not None


def result_of(row: Row, success_at: float) -> str:
    """The one word for how an episode went."""
    if row.reward is None:
        return row.outcome if has_failed(row) else "unrewarded"
    if row.reward >= success_at - 1e-9 * abs(success_at):  # ten rewards of 0.1 sum to under 1
        return "success"
    return "forfeited" if forfeited(row) else "miss"


class CellTally:
    def __init__(self, directory: Path, cell: Cell, success_at: float) -> None:
        self.directory = directory
        self.cell = cell
        self.success_at = success_at
        self.tasks: dict[bytes, TaskTally] = {}
        self.rewards = array("d")
        self.seconds = array("d")
        self.outcomes: Counter[str] = Counter()
        self.results: Counter[str] = Counter()
        self.unscored: Counter[str] = Counter()
        self.causes: Counter[tuple[str, str]] = Counter()
        self.tokens: Counter[str] = Counter()
        self.steps = self.restarted = self.forfeited = 0
        self.unseeded = False
        self._as_given: dict[bytes, bytes] = {}
        self._examples: dict[tuple[str, str], str] = {}

    def add(self, row: Row) -> None:
        result = result_of(row, self.success_at)
        self.outcomes[row.outcome] += 1
        self.results[result] += 1
        self.restarted += row.attempts > 1
        if row.tokens is not None:
            self.tokens.update(prompt=row.tokens.prompt, completion=row.tokens.completion)
        if row.reward is None:
            self.unscored[result] += 1
            self._note(result, row.error or "the env gave no reward")
            return
        if abs(row.reward) > _LARGEST_REWARD:
            raise UsageError(
                f"{self.directory}: task {row.task_index} has the reward {row.reward:g}, and "
                f"statistics stop at ±{_LARGEST_REWARD:g}; fix the env, and delete that row"
            )
        if forfeited(row):
            self.forfeited += 1
            self._note("forfeited", row.error or "")
        elif row.outcome not in FINISHED:
            self._note("penalised", row.error or row.outcome)
        if (task := self.tasks.get(key := task_key(row.task))) is None:
            task = self.tasks[key] = TaskTally()
            self.unseeded |= "seed" not in row.task
            given = {name: value for name, value in row.task.items() if name != "seed"}
            if self.cell.seeds_added and seeded(given, row.task_index) == row.task:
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
            into = merged.setdefault(self._as_given.get(key, key), TaskTally())
            into.scored += task.scored
            into.total += task.total
        return merged

    def _note(self, kind: str, message: str) -> None:
        """Messages that differ only in their numbers are one cause, shown by its first example."""
        shape = kind, _NUMBERS.sub("0", message[:300])
        if len(self._examples) < _MOST_CAUSES:
            self._examples.setdefault(shape, message[:300] + "…" * (len(message) > 300))
        self.causes[kind, self._examples.get(shape, "other messages")] += 1
