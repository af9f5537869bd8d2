"""Tasks, which are reset arguments: from seeds, a list, a file or a table, or a server's split."""

import hashlib
import itertools
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any, TypeAlias

from pydantic_core import from_json

from rollout_transports.errors import UsageError
from rollout_transports.messages import encode

from ..episodes.group import with_seed
from .spool import Spool
from .task_json import FORM
from .task_sources import read_tasks
from .task_values import Rows, task_line
from .user_files import MAX_TASK_CHARS, TOO_LONG

DEFAULT_EPISODES = 100
MAX_TASKS = 10_000_000
MAX_TOTAL_BYTES = 4 * 2**30

_LOOK_AHEAD = 10_000

Task: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Numbered:
    """Tasks that differ in one number: seeds, or the indices of a split."""

    key: str
    first: int
    count: int
    fixed: Mapping[str, Any]

    def __iter__(self) -> Iterator[Task]:
        return ({**self.fixed, self.key: self.first + index} for index in range(self.count))

    def lacks_seeds(self) -> bool:
        return self.key != "seed"

    def digest(self, count: int) -> str:
        """The same for any two sets whose first `count` tasks are the same."""
        return hashlib.sha256(encode({**self.fixed, self.key: self.first})).hexdigest()


@dataclass(frozen=True)
class Listed:
    """Kept as JSON lines, out of memory, so every iteration gives its own copy of each task."""

    lines: Spool
    count: int

    def __iter__(self) -> Iterator[Task]:
        return map(from_json, self.lines)

    def lacks_seeds(self) -> bool:
        return any("seed" not in task for task in self)

    def digest(self, count: int) -> str:
        digest = hashlib.sha256()
        for task in itertools.islice(self, count):
            digest.update(_canonical(task).encode())
        return digest.hexdigest()


@dataclass(frozen=True)
class Split:
    """Only the server knows its length."""

    name: str
    limit: int | None


TaskSet: TypeAlias = Numbered | Listed


def choose_tasks(
    *,
    tasks: str | PathLike[str] | Iterable[Mapping[str, Any]] | None,
    split: str | None,
    episodes: int | None,
    first_seed: int | None,
    meta: Collection[str] = (),
) -> TaskSet | Split:
    """`episodes` is the number of seeds, or takes that many from the start of the other sources.

    `meta` names the columns that will not be sent to the env. The tasks still hold them.
    """
    if sum(source is not None for source in (tasks, split, first_seed)) > 1:
        raise UsageError("tasks, a split and a first seed are three sources of tasks; give one")
    if split is not None:
        _Columns(meta).see(["split", "index"]).check("a split's tasks")
        return Split(split, episodes)
    if tasks is None:
        _Columns(meta).see(["seed"]).check("tasks that are only seeds")
        return Numbered("seed", first_seed or 0, episodes or DEFAULT_EPISODES, {})
    source = str(tasks) if isinstance(tasks, str | PathLike) else "tasks"
    return _listed(source, read_tasks(tasks, whole=episodes is None), episodes, meta)


def seeded(task: Task, index: int) -> Task:
    """The task with a seed, which is the same in every cell and directory that has it there."""
    return task if "seed" in task else with_seed(task, index, _canonical(from_json(encode(task))))


def _canonical(task: Task) -> str:
    return json.dumps(task, sort_keys=True)


def _listed(source: str, rows: Rows, limit: int | None, meta: Collection[str]) -> Listed:
    lines, count, columns = Spool(), 0, _Columns(meta)
    for count, (place, task) in enumerate(itertools.islice(rows, limit), 1):
        if not isinstance(task, Mapping):
            raise UsageError(f"{source} {place} is not an object; give {FORM}")
        if count > MAX_TASKS or lines.size > MAX_TOTAL_BYTES:
            raise UsageError(
                f"{source} has over {MAX_TASKS:,} tasks or {MAX_TOTAL_BYTES // 2**30} GiB of them; "
                "set a number of episodes"
            )
        if len(line := task_line(task, f"{source} {place}", meta)) > MAX_TASK_CHARS:
            raise UsageError(f"{source} {place} {TOO_LONG}")
        lines.append(line)
        columns.see(task)
    if not count:
        raise UsageError(f"{source} holds no task; give a table with a header and a row, or {FORM}")
    # A column that few tasks have may first come after those that are played.
    for _, task in itertools.islice(rows, _LOOK_AHEAD) if columns.missing else ():
        columns.see(task if isinstance(task, Mapping) else ())
    columns.check(source)
    return Listed(lines, count)


class _Columns:
    """Looks for the `meta` columns, and keeps some of the others to show."""

    def __init__(self, meta: Collection[str]) -> None:
        self.missing = set(meta)
        self._seen: dict[str, None] = {}

    def see(self, names: Iterable[str]) -> "_Columns":
        if self.missing:
            self.missing.difference_update(names)
            self._seen |= dict.fromkeys(names if len(self._seen) < 100 else ())
        return self

    def check(self, source: str) -> None:
        if self.missing:
            raise UsageError(
                f"meta names {min(self.missing)!r}, which is not a column of {source}; "
                f"the columns are: {', '.join(map(str, self._seen)) or 'none'}"
            )
