"""The tasks of a training job, and a place among them that can be saved and taken up again."""

import itertools
import json
import warnings
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from os import PathLike
from typing import Any

from pydantic import BaseModel, NonNegativeInt

from rollout_transports.errors import UsageError
from rollout_transports.redaction import secrets_in

from ..episodes.group import drawn_tasks
from ..options import TaskOptions
from ..tasks.task_set import Split, choose_tasks

_NOT_JSON = "<no JSON>"


def iter_tasks(options: TaskOptions, meta: Collection[str] = ()) -> Iterable[Mapping[str, Any]]:
    """Return the tasks that the options name, with their `meta` columns still in them.

    A file or a table is read and checked at once. Any other iterable may be endless, so it is read
    only as the result is. Raises `UsageError` for a bad source, and on iteration for a split.
    """
    require_source(options)
    tasks = options.tasks
    is_lazy = not (isinstance(tasks, str | PathLike | None) or hasattr(tasks, "columns"))
    if is_lazy and options.split is None and options.first_seed is None:
        tasks = tasks if options.episodes is None else itertools.islice(tasks, options.episodes)
    else:
        tasks = choose_tasks(options, meta)
    if isinstance(tasks, Split):
        return _unlisted_split()
    if options.reset:
        tasks = ({**e, **options.reset} if isinstance(e, Mapping) else e for e in tasks)
    return tasks  # type: ignore[no-any-return]


def require_source(options: TaskOptions) -> None:
    """Raise `UsageError` unless the options name some tasks. Training has no default ones."""
    tasks, has_others = options.tasks, options.episodes or options.split is not None
    is_source = isinstance(tasks, Iterable | PathLike) and not isinstance(tasks, Mapping)
    if not (is_source or (tasks is None and has_others)):
        raise UsageError(
            "tasks is an iterable of reset arguments, such as [{'seed': 1}], or a file of them; "
            "for plain seeds, give episodes="
        )


def _unlisted_split() -> Iterator[Mapping[str, Any]]:
    yield from ()
    raise UsageError(
        "only the server can list a split, and it has not been reached yet; open the feeder before "
        "loading its state, or give a trainer the tasks as [{'split': NAME, 'index': 0}, ...]"
    )


@dataclass(frozen=True, slots=True)
class Drawn:
    """A task, with its position in the stream."""

    index: int
    task: dict[str, Any]
    shared: Mapping[str, Any]
    """The task, with the seed that was drawn for its group if it had none."""


class _UnfinishedTask(BaseModel, strict=True):
    index: NonNegativeInt
    task: dict[str, Any] | None
    """`None` if JSON cannot hold it, or it holds a secret."""
    seed: int | None


class StreamState(BaseModel, strict=True):
    """How many tasks were drawn, a checksum of them, and those that are still to be played."""

    drawn: NonNegativeInt
    digest: int
    owed: list[_UnfinishedTask]


class TaskStream:
    """Draws an env's tasks one by one, and keeps count for a checkpoint."""

    def __init__(self, tasks: Iterable[Mapping[str, Any]], group_size: int) -> None:
        self.drawn = 0
        self._tasks = drawn_tasks(tasks, group_size)
        self._digest = 0

    def draw(self) -> Drawn | None:
        """Return the next task, or `None` at the end. Raises what the user's iterable does."""
        for index, given, shared in self._tasks:
            self.drawn += 1
            self._digest = zlib.crc32(_as_text(given).encode(), self._digest)
            return Drawn(index, given, shared)
        return None

    def state(self, owed: Iterable[Drawn]) -> dict[str, Any]:
        """Return the `StreamState` as JSON. `owed` are to be played again after a resume."""
        listed = [
            {
                "index": each.index,
                "task": _to_store(each.task),
                "seed": None if "seed" in each.task else each.shared.get("seed"),
            }
            for each in sorted(owed, key=lambda each: each.index)
        ]
        return {"drawn": self.drawn, "digest": self._digest, "owed": listed}

    def skip_to(self, saved: StreamState) -> list[Drawn]:
        """Draw up to a saved place, and return the tasks that were still to be played there."""
        tasks = {each.index: each.task for each in saved.owed}
        while self.drawn < saved.drawn and (drawn := self.draw()):
            # The iterable's own task has the types that JSON has lost.
            kept = tasks.get(drawn.index, {})
            if drawn.index in tasks and (kept is None or _as_text(drawn.task) == _as_text(kept)):
                tasks[drawn.index] = drawn.task
        if (self.drawn, self._digest) != (saved.drawn, saved.digest):
            warnings.warn(
                f"the first {saved.drawn:,} tasks are not those of the saved feeder, so some may "
                "be skipped or trained on twice; give the same tasks in the same order, from the "
                "start",
                stacklevel=4,
            )
        seeds = {
            each.index: {} if each.seed is None else {"seed": each.seed} for each in saved.owed
        }
        found = {index: task for index, task in tasks.items() if task is not None}
        return [Drawn(index, task, task | seeds[index]) for index, task in found.items()]


def _to_store(task: Mapping[str, Any]) -> Any:
    return None if _NOT_JSON in (text := _as_text(task)) or secrets_in(task) else json.loads(text)


def _as_text(task: Mapping[str, Any]) -> str:
    """Return a task as JSON, with a placeholder for objects, which may be huge or single-use."""
    try:
        return json.dumps(task, sort_keys=True, default=_json_placeholder, allow_nan=False)
    except (TypeError, ValueError):  # odd keys, or it refers to itself
        return json.dumps([_NOT_JSON, sorted(map(str, task))])


def _json_placeholder(value: object) -> object:
    return int(value) if isinstance(value, Integral) else _NOT_JSON
