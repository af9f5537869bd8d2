"""A feeder's way through its tasks, which can be saved and taken up again."""

import json
import warnings
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from pydantic import BaseModel, NonNegativeInt

from rollout_transports.redaction import secrets_in

from ..episodes.group import drawn_tasks

_OTHER = "<no JSON>"


@dataclass(frozen=True, slots=True)
class Drawn:
    index: int
    task: dict[str, Any]
    shared: Mapping[str, Any]
    """The task, with the seed that was drawn for its group if it had none."""


class Owed(BaseModel, strict=True):
    index: NonNegativeInt
    task: dict[str, Any] | None
    """`None` if JSON cannot hold it, or it holds a secret."""
    seed: int | None


class Place(BaseModel, strict=True):
    drawn: NonNegativeInt
    digest: int
    owed: list[Owed]


class TaskStream:
    def __init__(self, tasks: Iterable[Mapping[str, Any]], group_size: int) -> None:
        self.drawn = 0
        self._tasks = drawn_tasks(tasks, group_size)
        self._digest = 0

    def draw(self) -> Drawn | None:
        """`None` at the end. Raises what the user's iterable does."""
        for index, given, shared in self._tasks:
            self.drawn += 1
            self._digest = zlib.crc32(_as_text(given).encode(), self._digest)
            return Drawn(index, given, shared)
        return None

    def state(self, owed: Iterable[Drawn]) -> dict[str, Any]:
        """`owed` have been drawn, and are to be played again after a resume."""
        listed = [
            {
                "index": each.index,
                "task": _to_store(each.task),
                "seed": None if "seed" in each.task else each.shared.get("seed"),
            }
            for each in sorted(owed, key=lambda each: each.index)
        ]
        return {"drawn": self.drawn, "digest": self._digest, "owed": listed}

    def skip_to(self, saved: Place) -> list[Drawn]:
        """Returns the tasks that were owed."""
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
    return None if _OTHER in (text := _as_text(task)) or secrets_in(task) else json.loads(text)


def _as_text(task: Mapping[str, Any]) -> str:
    """It never looks into another kind of object, which may be huge, or be used up by that."""
    try:
        return json.dumps(task, sort_keys=True, default=_stand_in, allow_nan=False)
    except (TypeError, ValueError):  # odd keys, or it refers to itself
        return json.dumps([_OTHER, sorted(map(str, task))])


def _stand_in(value: object) -> object:
    return int(value) if isinstance(value, Integral) else _OTHER
