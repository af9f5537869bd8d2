"""Sets of tasks: a range of seeds, the rows of a file or a list, or a split on the server."""

import hashlib
import itertools
import json
import tempfile
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from pydantic_core import from_json

from rollout_transports.errors import UsageError
from rollout_transports.messages import encode
from rollout_transports.redaction import redacted

from ..episodes.group import with_seed
from ..options.play import DEFAULT_EPISODES, MAX_TASKS, TaskOptions
from .json_files import EXPECTED_JSON
from .sources import read_rows, resolve_source
from .user_files import MAX_TASK_CHARS, TOO_LONG
from .values import encode_task

MAX_TOTAL_BYTES = 4 * 2**30

_ROWS_SEARCHED_FOR_META = 10_000
_MAX_COLUMNS_SHOWN = 100

Task: TypeAlias = dict[str, Any]
"""The arguments of one reset."""
TaskSource: TypeAlias = str | PathLike[str] | Iterable[Mapping[str, Any]]
"""A file, a dataset named like `hf:OWNER/NAME`, a table in memory, or any iterable of dicts."""


@dataclass(frozen=True)
class NumberedTasks:
    """Tasks that differ only in the number under `key`: a seed, or an index into a split."""

    key: str
    first: int
    count: int
    fixed: Mapping[str, Any]

    def __iter__(self) -> Iterator[Task]:
        return ({**self.fixed, self.key: self.first + index} for index in range(self.count))

    def lacks_seeds(self) -> bool:
        return self.key != "seed"

    def digest(self, count: int) -> str:
        """Return a hash that two sets share if their first `count` tasks are the same."""
        return hashlib.sha256(encode({**self.fixed, self.key: self.first})).hexdigest()


class ListedTasks:
    """Tasks kept as JSON lines, in a temporary file once they pass 1 MiB.

    Append all the tasks first. Any number of threads may then iterate, each with its own copies.
    """

    def __init__(self) -> None:
        self.count = 0
        self.total_bytes = 0
        self._file = tempfile.SpooledTemporaryFile(2**20)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append(self, line: bytes) -> None:
        try:
            self.total_bytes += self._file.write(line + b"\n")
        except OSError as error:
            raise UsageError(
                f"cannot keep the tasks in a temporary file ({error.strerror}); "
                "set TMPDIR to a folder with room"
            ) from None
        self.count += 1

    def __iter__(self) -> Iterator[Task]:
        offset = 0
        while offset < self.total_bytes:
            with self._lock:
                self._file.seek(offset)
                lines = self._file.readlines(2**14)
            offset += sum(map(len, lines))
            yield from map(from_json, lines)

    def lacks_seeds(self) -> bool:
        return any("seed" not in task for task in self)

    def digest(self, count: int) -> str:
        """Return a hash that two sets share if their first `count` tasks are the same."""
        digest = hashlib.sha256()
        for task in itertools.islice(self, count):
            digest.update(json.dumps(task, sort_keys=True).encode())
        return digest.hexdigest()


@dataclass(frozen=True)
class Split:
    """A split that the env's server holds. Its length is unknown until the server is asked."""

    name: str
    limit: int | None


TaskSet: TypeAlias = NumberedTasks | ListedTasks


def choose_tasks(
    options: TaskOptions, meta: Collection[str] = (), folder: Path | None = None
) -> TaskSet | Split:
    """Return the rows of `tasks`, the server's `split`, or else seeds from `first_seed` on.

    A relative path starts from `folder`. Raises `UsageError` if more than one of the three is
    given, and as `load_tasks` does.
    """
    if sum(each is not None for each in (options.tasks, options.split, options.first_seed)) > 1:
        raise UsageError("tasks, a split and a first seed are three sources of tasks; give one")
    if options.tasks is not None:
        source = resolve_source(options.tasks, folder) if folder else options.tasks
        return load_tasks(source, limit=options.episodes, meta=meta)
    if options.split is not None:
        _require_columns(meta, ["split", "index"], "a split's tasks")
        return Split(options.split, options.episodes)
    _require_columns(meta, ["seed"], "tasks that are only seeds")
    return NumberedTasks("seed", options.first_seed or 0, options.episodes or DEFAULT_EPISODES, {})


def load_tasks(
    source: TaskSource, *, limit: int | None = None, meta: Collection[str] = ()
) -> ListedTasks:
    """Read and validate the tasks in `source`, or only the first `limit` of them.

    `meta` names the columns that will not be sent to the env; the tasks still hold them. Raises
    `UsageError`, with the row, if the source is unreadable, empty, too large or not JSON values.
    """
    name = str(source) if isinstance(source, str | PathLike) else "tasks"
    tasks = ListedTasks()
    columns: dict[str, None] = {}  # an ordered set

    def note_columns(task: Iterable[str]) -> None:
        columns.update((c, None) for c in task if c in meta or len(columns) < _MAX_COLUMNS_SHOWN)

    with closing(read_rows(source, reads_all=limit is None, meta=meta)) as rows:
        for place, task in itertools.islice(rows, limit):
            if not isinstance(task, Mapping):
                raise UsageError(f"{name} {place} is not an object; give {EXPECTED_JSON}")
            if tasks.count >= MAX_TASKS or tasks.total_bytes > MAX_TOTAL_BYTES:
                raise UsageError(
                    f"{name} has over {MAX_TASKS:,} tasks or {MAX_TOTAL_BYTES // 2**30} GiB of "
                    "them; set a number of episodes"
                )
            if len(line := encode_task(task, f"{name} {place}", meta)) > MAX_TASK_CHARS:
                raise UsageError(f"{name} {place} {TOO_LONG}")
            tasks.append(line)
            if meta:
                note_columns(task)
        if not tasks.count:
            raise UsageError(
                f"{name} holds no task; give a table with a header and a row, or {EXPECTED_JSON}"
            )
        if set(meta) - columns.keys():  # a rare column may first appear after the limit
            for _, task in itertools.islice(rows, _ROWS_SEARCHED_FOR_META):
                note_columns(task if isinstance(task, Mapping) else ())
    _require_columns(meta, columns, name)
    return tasks


def with_task_seed(task: Task, index: int) -> Task:
    """Return the task with a seed. A missing one is derived from the task and its index alone."""
    if "seed" in task:
        return task
    as_stored = redacted(from_json(encode(task)), (), by_name=True)
    return with_seed(task, index, json.dumps(as_stored, sort_keys=True))


def _require_columns(meta: Collection[str], columns: Collection[str], source: str) -> None:
    if missing := set(meta).difference(columns):
        raise UsageError(
            f"meta names {min(missing)!r}, which is not a column of {source}; "
            f"the columns are: {', '.join(map(str, columns)) or 'none'}"
        )
