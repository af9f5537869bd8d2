"""Stores the episodes in play, each in a file of its own that is deleted when its row is stored.

Each line holds what is new since the line before, in the form of a row. A line that is not whole
ends the file.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from rollout_transports.json_values import to_json_value
from rollout_transports.redaction import REDACTED, distinctive_secrets, known_secrets, secrets_in

from ..episodes.episode import Decision, Episode, Job, Step, produced_decision, up_to
from ..episodes.rules import error_text
from .format import Row
from .masking import checksum
from .rows import to_row
from .stored_turns import CallStore, reply_of, what_became_of

UNFINISHED = "unfinished"

Place: TypeAlias = tuple[int, int]
"""A task's index and a sample."""

_GROWING = ("steps", "turns", "messages")
_NAME = re.compile(r"([0-9a-f]{16})\.(\d+)\.(\d+)\.(jsonl|new)")
_MASK = re.compile(rf"{re.escape(REDACTED)} \(secret crc [0-9a-f]{{4}}\)")
_DECISION_FIELDS = [each.name for each in fields(Decision)]


class Point(NamedTuple):
    """A moment of an episode, between two of its awaits."""

    steps: int
    turns: int
    decided: Decision | None
    """The decision whose action is to be sent next, or that ended the episode."""
    totals: dict[str, Any]
    """The row's `tokens`, `requests` and `cost` so far, and whether it is `redrawn`."""
    has_ended: bool = False


class Lines:
    """Makes the lines of one episode's file, in time and space that follow what is new."""

    def __init__(self, job: Job, episode: Episode) -> None:
        self._job, self._episode = job, episode
        self._messages: list[dict[str, Any]] = []
        self._requests = CallStore(episode, self._messages)
        self._chats: list[Sequence[object]] = []  # held, since messages are known by their ids
        self._steps = self._turns = 0
        self._tools: Sequence[object] = ()
        self.count = 0

    def up_to(self, point: Point, **more: Any) -> bytes:
        """Return the line that brings the file to this point, and sets `more` of the row."""
        episode, known = self._episode, len(self._messages)
        new = point.totals | more
        if not self.count:
            start = up_to(episode, 0)
            start.outcome = "lost"
            row = to_row("", replace(self._job, task={}, meta={}), start)
            new = row.model_dump(exclude_defaults=True) | new
        if episode.tools is not self._tools:
            new["tools"] = self._tools = episode.tools
        if self._turns:  # the env may have refused its action since
            new["last_turn"] = what_became_of(episode.turns[self._turns - 1])
        if point.has_ended:
            new |= {name: getattr(episode, name) for name in ("outcome", "answer", "bonus")}
            new["error"] = episode.error and error_text(episode.error)
        new |= {
            "steps": [self._step(at) for at in range(self._steps, point.steps)],
            "turns": [self._turn(at) for at in range(self._turns, point.turns)],
            "last_decision": self._decision(point.decided, point.steps),
            "messages": self._messages[known:],
        }
        self._steps, self._turns, self.count = point.steps, point.turns, self.count + 1
        return json.dumps(to_json_value(new, keep_nan=True), separators=(",", ":")).encode() + b"\n"

    def _step(self, number: int) -> dict[str, Any]:
        step = self._episode.steps[number]
        stored = {each.name: getattr(step, each.name) for each in fields(Step)}
        return stored | {"decision": self._decision(step.decision, number)}

    def _turn(self, number: int) -> dict[str, Any]:
        turn = self._episode.turns[number]
        self._chats.append(turn.messages)
        return reply_of(turn) | what_became_of(turn) | self._requests.request_of(number)

    def _decision(self, decision: Decision | None, step: int) -> dict[str, Any] | None:
        if decision is None:
            return None
        stored = {name: getattr(decision, name) for name in _DECISION_FIELDS}
        turns = self._episode.turns
        for number in reversed(range(len(turns))):
            if turns[number].step < step:
                break
            if turns[number].step == step and produced_decision(turns[number], decision):
                return stored | {"turn": number, "prompt_ids": None}
        return stored


class Unfinished:
    """The files of one cell's episodes in play. No error of the disk is raised."""

    def __init__(self, directory: Path, cell: str) -> None:
        self._folder = directory / UNFINISHED
        self._name = hashlib.sha256(ascii(cell).encode()).hexdigest()[:16]

    def places(self) -> set[Place]:
        """Return the episodes that have a file."""
        with suppress(OSError):
            found = filter(None, map(_NAME.fullmatch, os.listdir(self._folder)))
            return {(int(it[2]), int(it[3])) for it in found if it[1] == self._name}
        return set()

    def writer(self, place: Place, job: Job) -> Callable[[bytes, bool], None]:
        """Return a function that adds a line to the file, or with `is_first` begins it anew."""
        masks: list[tuple[str, str]] | None = None

        def write(line: bytes, is_first: bool) -> None:
            nonlocal masks
            if (masks := _masks(job) if is_first else masks) is None:
                return
            for secret, mask in masks:
                line = line.replace(secret.encode(), mask.encode())
            path = self._path(place)
            draft = path.with_suffix(".new")
            try:
                if is_first:  # a kill now must leave what an earlier run has stored
                    self._folder.mkdir(exist_ok=True)
                    draft.write_bytes(line)
                    draft.replace(path)
                else:
                    with path.open("ab") as file:
                        file.write(line)
            except OSError:
                masks = None  # so that no line follows one that is missing
                with suppress(OSError):
                    draft.unlink()

        return write

    def read(self, place: Place, job: Job) -> Row | None:
        """Return the episode so far, with no task, and as `lost` if it has not ended."""
        row: dict[str, Any] = {name: [] for name in _GROWING}
        secrets = {mask: secret for secret, mask in _masks(job)}
        with suppress(OSError, ValueError, KeyError), self._path(place).open("rb") as lines:
            for line in lines:
                _add(row, json.loads(_MASK.sub(lambda found: secrets[found[0]], line.decode())))
        try:
            for decision in [*(step["decision"] for step in row["steps"]), row["last_decision"]]:
                if decision and "turn" in decision:
                    row["turns"][decision["turn"]]["decided"] = True
            return Row.model_validate(row)
        except (ValueError, LookupError, TypeError):
            return None

    def delete(self, place: Place) -> None:
        for suffix in (".jsonl", ".new"):
            with suppress(OSError):
                self._path(place).with_suffix(suffix).unlink()

    def close(self) -> None:
        with suppress(OSError):
            self._folder.rmdir()  # only if it is empty

    def _path(self, place: Place) -> Path:
        return self._folder / f"{self._name}.{place[0]}.{place[1]}.jsonl"


def delete_other_cells(directory: Path, cells: Iterable[str]) -> None:
    """Delete the files of every cell but these."""
    names = {Unfinished(directory, cell)._name for cell in cells}
    with suppress(OSError):
        for path in list((directory / UNFINISHED).iterdir()):
            if (found := _NAME.fullmatch(path.name)) and found[1] not in names:
                path.unlink()


def _add(row: dict[str, Any], new: Any) -> None:
    if not (isinstance(new, dict) and all(isinstance(new.get(name), list) for name in _GROWING)):
        raise ValueError("the line is damaged")
    if row["turns"] and isinstance(row["turns"][-1], dict):
        row["turns"][-1] |= new.pop("last_turn", {})
    for name in _GROWING:
        row[name] += new.pop(name)
    row |= new


def _masks(job: Job) -> list[tuple[str, str]]:
    """Return each secret as JSON escapes it, and a mask by which only its holder can restore it."""
    known = known_secrets() | secrets_in([job.task, job.meta])
    secrets = sorted(distinctive_secrets(known), key=len, reverse=True)
    return [(json.dumps(each)[1:-1], f"{REDACTED} (secret {checksum(each)})") for each in secrets]
