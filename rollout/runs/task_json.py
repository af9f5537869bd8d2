"""Tasks from JSON Lines, or from one JSON array, read a piece at a time."""

import itertools
import json
import re
from pathlib import Path
from typing import IO, Any

from rollout_transports.errors import UsageError

from .task_values import Rows
from .user_files import MAX_TASK_CHARS, TOO_LONG, checked_text, lines

FORM = 'one JSON object a line, like {"seed": 1}, or one JSON array of them'

_CHUNK = 2**18
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_decode = json.JSONDecoder().raw_decode


def read_json(text: IO[str], path: Path) -> Rows:
    window = _Window(text, path)
    if window.take("["):
        yield from _items(window)
        return
    for number, line in enumerate(lines(text, path), 1):
        if line.strip():
            try:
                task = json.loads(line.rstrip("\r\n"))
            except (ValueError, RecursionError) as error:
                raise _not_json(path, number, 0, error) from None
            yield f"line {number}", task


def _items(window: "_Window") -> Rows:
    for number in () if window.take("]") else itertools.count(1):
        yield f"item {number}", window.value()
        if window.take("]"):
            break
        if not window.take(","):
            raise window.error("Expecting ',' or ']'")
    if window.peek():
        raise window.error("Extra data")


class _Window:
    """The part of a file that is being parsed."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at = "", 0
        self._line, self._column = 1, 0  # where the text starts in the file

    def peek(self) -> str:
        """The next character after any space, or nothing at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._slide():
                return ""
        self._at = found.start()
        return found[0]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._at = _decode(self._text, self._at)
                return value
            except (ValueError, RecursionError) as error:
                failure = _not_json(self._path, self._line, self._column, error)
                if len(self._text) - self._at > MAX_TASK_CHARS:
                    raise UsageError(f"{failure}. If it is JSON, a task {TOO_LONG}") from None
                if not (isinstance(error, json.JSONDecodeError) and self._slide()):
                    raise failure from None

    def error(self, problem: str) -> UsageError:
        error = json.JSONDecodeError(problem, self._text, self._at)
        return _not_json(self._path, self._line, self._column, error)

    def _slide(self) -> bool:
        read, rest = self._text[: self._at], self._text[self._at :]
        if not (more := self._file.read(max(_CHUNK, len(rest)))):
            return False
        self._line += read.count("\n")
        self._column = len(read.rpartition("\n")[2]) + (0 if "\n" in read else self._column)
        self._text, self._at = checked_text(rest + more, self._path, self._line), 0
        return True


def _not_json(path: Path, line: int, column: int, error: Exception) -> UsageError:
    problem = "a number is too long, or the nesting too deep"
    if isinstance(error, json.JSONDecodeError):
        line += error.lineno - 1
        problem = f"{error.msg}, column {error.colno + (column if error.lineno == 1 else 0)}"
    return UsageError(f"{path} line {line} is not JSON ({problem}); give {FORM}")
