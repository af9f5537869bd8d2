"""Tasks, which are reset arguments: from seeds, from a list or a file, or from a server's split."""

import hashlib
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from pydantic_core import from_json

from rollout_transports.errors import UsageError
from rollout_transports.messages import encode

from ..episodes.group import with_seed

DEFAULT_EPISODES = 100
MAX_TASKS = 10_000_000
MAX_FILE_BYTES = 2**30

_FORM = 'give one JSON object a line, like {"seed": 1}, or one JSON array of them'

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
    """Kept as JSON lines, which take a fraction of the memory of dicts and cannot be mutated."""

    lines: bytes
    count: int

    def __iter__(self) -> Iterator[Task]:
        return map(from_json, io.BytesIO(self.lines))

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
) -> TaskSet | Split:
    """`episodes` is the number of seeds, or takes that many from the start of the other sources."""
    if sum(source is not None for source in (tasks, split, first_seed)) > 1:
        raise UsageError("tasks, a split and a first seed are three sources of tasks; give one")
    if split is not None:
        return Split(split, episodes)
    if tasks is None:
        return Numbered("seed", first_seed or 0, episodes or DEFAULT_EPISODES, {})
    if isinstance(tasks, str | PathLike):
        return _listed(str(tasks), _read(Path(tasks)), episodes)
    if isinstance(tasks, Mapping) or not isinstance(tasks, Iterable):
        raise UsageError("tasks is a file or a list of reset arguments, such as [{'seed': 1}]")
    placed = ((f"item {number}", task) for number, task in enumerate(tasks, 1))
    return _listed("tasks", placed, episodes)


def seeded(task: Task, index: int) -> Task:
    """The task with a seed, which is the same in every cell and directory that has it there."""
    return task if "seed" in task else with_seed(task, index, _canonical(from_json(encode(task))))


def _canonical(task: Task) -> str:
    return json.dumps(task, sort_keys=True)


def read_bytes(path: Path, limit: int) -> bytes:
    """A user's file, which may be a pipe."""
    data = io.BytesIO()
    try:
        with path.open("rb") as file:
            while data.tell() <= limit and (chunk := file.read(2**20)):
                data.write(chunk)
    except OSError as error:
        raise UsageError(f"cannot read {path} ({error.strerror}); check the path") from None
    if data.tell() > limit:
        raise UsageError(f"{path} is over {limit // 2**20:,} MiB; split it up")
    return data.getvalue()


def as_text(raw: bytes, path: Path, line: int = 1) -> str:
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line += raw.count(b"\n", 0, error.start)
        raise UsageError(f"{path} line {line} is not UTF-8; save the file as UTF-8") from None


def checked_json(value: Mapping[str, Any], where: str) -> bytes:
    try:
        encoded = encode(dict(value))
        from_json(encoded)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"{where} cannot be sent ({error}); use plain JSON values, nested under 200 deep"
        ) from None
    return encoded


def _listed(source: str, tasks: Iterable[tuple[str, Any]], limit: int | None) -> Listed:
    lines, count = io.BytesIO(), 0
    for count, (place, task) in enumerate(itertools.islice(tasks, limit), 1):
        if not isinstance(task, Mapping):
            raise UsageError(f"{source} {place} is not an object; {_FORM}")
        if count > MAX_TASKS:
            raise UsageError(f"{source} has over {MAX_TASKS:,} tasks; set a number of episodes")
        lines.write(checked_json(task, f"{source} {place}") + b"\n")
    if not count:
        raise UsageError(f"{source} holds no task; {_FORM}")
    return Listed(lines.getvalue(), count)


def _read(path: Path) -> Iterator[tuple[str, Any]]:
    raw = read_bytes(path, MAX_FILE_BYTES)
    if raw.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
        for number, task in enumerate(_parse(as_text(raw, path), path, 1), 1):
            yield f"item {number}", task
        return
    for number, line in enumerate(raw.splitlines(), 1):
        if (text := as_text(line, path, number)).strip():
            yield f"line {number}", _parse(text, path, number)


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line, problem = line + error.lineno - 1, f"{error.msg}, column {error.colno}"
    except (ValueError, RecursionError):
        problem = "a number is too long, or the nesting too deep"
    raise UsageError(f"{path} line {line} is not JSON ({problem}); {_FORM}")
