"""Tasks, which are reset arguments: from seeds, a list, a file or a table, or a server's split."""

import hashlib
import itertools
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from os import PathLike
from typing import Any, TypeAlias

from pydantic_core import from_json

from rollout_transports.errors import UsageError
from rollout_transports.messages import encode
from rollout_transports.redaction import redacted

from ..episodes.group import with_seed
from .json_files import FORM
from .sources import read_tasks
from .spool import Spool
from .user_files import MAX_TASK_CHARS, TOO_LONG
from .values import Rows, task_line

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
        _check_meta(meta, ["split", "index"], "a split's tasks")
        return Split(split, episodes)
    if tasks is None:
        _check_meta(meta, ["seed"], "tasks that are only seeds")
        return Numbered("seed", first_seed or 0, episodes or DEFAULT_EPISODES, {})
    source = str(tasks) if isinstance(tasks, str | PathLike) else "tasks"
    with closing(read_tasks(tasks, whole=episodes is None, meta=meta)) as rows:
        return _listed(source, rows, episodes, meta)


def seeded(task: Task, index: int) -> Task:
    """The task with a seed, which is the same in every cell and directory that has it there."""
    if "seed" in task:
        return task
    as_stored = redacted(from_json(encode(task)), (), by_name=True)
    return with_seed(task, index, _canonical(as_stored))


def _canonical(task: Task) -> str:
    return json.dumps(task, sort_keys=True)


def _listed(source: str, rows: Rows, limit: int | None, meta: Collection[str]) -> Listed:
    lines, count = Spool(), 0
    columns: dict[str, None] = {}  # those of `meta`, and some others to show

    def see(task: Iterable[str]) -> None:
        columns.update((name, None) for name in task if name in meta or len(columns) < 100)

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
        see(task if meta else ())
    if not count:
        raise UsageError(f"{source} holds no task; give a table with a header and a row, or {FORM}")
    # A column that few tasks have may first come after those that are played.
    for _, task in itertools.islice(rows, _LOOK_AHEAD) if set(meta) - columns.keys() else ():
        see(task if isinstance(task, Mapping) else ())
    _check_meta(meta, columns, source)
    return Listed(lines, count)


def _check_meta(meta: Collection[str], columns: Collection[str], source: str) -> None:
    if missing := set(meta).difference(columns):
        raise UsageError(
            f"meta names {min(missing)!r}, which is not a column of {source}; "
            f"the columns are: {', '.join(map(str, columns)) or 'none'}"
        )
