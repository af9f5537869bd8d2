"""`branches.jsonl`, which holds the curves that `rollout branch` has measured in a run."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeAlias

from pydantic import BaseModel, FiniteFloat

from .format import Count, Row

BRANCHES = "branches.jsonl"

Span: TypeAlias = tuple[FiniteFloat, FiniteFloat]
Verdict: TypeAlias = Literal["lost", "no_single_step", "never_likely", "succeeded", "unknown"]


class BranchPoint(BaseModel, frozen=True):
    """What came of the `episodes` that kept the first `step` steps of a stored one."""

    step: Count
    episodes: Count
    successes: Count
    unknown: Count
    """The episodes that failed, or were second tries. They are not among the `successes`."""
    chance: FiniteFloat | None
    """The share of successes among the others."""
    range: Span
    """The share of successes if no unknown episode was one, and if all were."""
    interval: Span
    """The exact 95% interval around that `range`."""
    mean_reward: FiniteFloat | None
    mean_range: Span | None


class Curve(BaseModel, frozen=True):
    """One policy's chance of success along one stored episode."""

    cell: str
    task_index: Count
    sample: Count
    digest: str
    """The `digest_of` the episode, since a retry may store another under the same name."""
    policy: str
    success: str
    """What counted as a success, in words."""
    points: list[BranchPoint]
    verdict: Verdict | None
    lost_at: Count | None
    finding: str
    notes: list[str]


def digest_of(row: Row) -> str:
    """Return a digest of what was played in an episode."""
    played = [row.first, [(step.get("action"), step.get("observation")) for step in row.steps]]
    return hashlib.sha256(json.dumps([played, row.outcome]).encode()).hexdigest()[:16]


def add_curve(directory: Path, curve: Curve) -> None:
    """Store a curve. One appended write needs no lock, so the run may still be going on."""
    line = json.dumps(curve.model_dump(), separators=(",", ":")).encode() + b"\n"
    with (directory / BRANCHES).open("a+b") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        file.write(line if file.read(1) in (b"", b"\n") else b"\n" + line)


class StoredCurves:
    """A directory's curves: for each episode, the latest of each policy and rule of success."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / BRANCHES
        self._size = self._size_now()
        self._curves: dict[tuple[str, int, int], dict[tuple[str, str, str], Curve]] = {}
        for each in _read(self._path):
            own = self._curves.setdefault((each.cell, each.task_index, each.sample), {})
            own.pop(key := (each.digest, each.policy, each.success), None)
            own[key] = each

    @property
    def is_stale(self) -> bool:
        """Whether the file has changed since it was read."""
        return self._size != self._size_now()

    def _size_now(self) -> int:
        with suppress(OSError):
            return self._path.stat().st_size
        return 0

    def of(self, row: Row) -> list[Curve]:
        """Return the episode's curves, the latest first."""
        own = self._curves.get((row.cell, row.task_index, row.sample), {})
        digest = digest_of(row) if own else None
        return [each for each in reversed(own.values()) if each.digest == digest]


def _read(path: Path) -> Iterator[Curve]:
    with suppress(OSError), path.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, RecursionError):  # a torn line loses only its own curve
                yield Curve.model_validate(json.loads(line))
