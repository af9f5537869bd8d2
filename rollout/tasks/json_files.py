"""Reads tasks from JSON Lines or from one JSON array, without holding the file in memory."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import ijson

from rollout_transports.errors import UsageError

from .user_files import MAX_TASK_CHARS, TOO_LONG, read_lines, require_utf8
from .values import Rows

EXPECTED_JSON = 'one JSON object a line, like {"seed": 1}, or one JSON array of them'

_TOO_DEEP = "a number is too long, or the nesting too deep"
_MAX_DEPTH = 1000
_NESTING = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


def read_json_lines(text: IO[str], path: Path) -> Rows:
    for number, line in enumerate(read_lines(text, path), 1):
        try:
            if line.strip():
                yield f"line {number}", json.loads(line.rstrip("\r\n"))
        except (ValueError, RecursionError) as error:
            problem = _TOO_DEEP
            if isinstance(error, json.JSONDecodeError):
                problem = f"{error.msg}, column {error.colno}"
            raise UsageError(
                f"{path} line {number} is not JSON ({problem}); give {EXPECTED_JSON}"
            ) from None


def read_json_array(text: IO[str], path: Path) -> Rows:
    line = 1  # check the encoding first, while lines can still be counted
    while piece := text.read(2**20):
        line += require_utf8(piece, path, line).count("\n")
    text.seek(0)
    number, depth, size, task = 1, 0, 0, ijson.ObjectBuilder()

    def pieces() -> Iterator[bytes]:
        nonlocal size
        while size <= MAX_TASK_CHARS and (piece := text.read(2**16)):
            size += len(piece)
            # ijson frees what it has read only when a piece ends outside a string.
            head, end, tail = piece.encode().rpartition(b"},")
            yield from filter(None, [head + end, tail])

    # The C backend refuses integers over 64 bits, alters lone surrogates, and can crash.
    events = ijson.get_backend("python").basic_parse(ijson.from_iter(pieces()), use_float=True)
    try:
        next(events)  # the array's own start
        for event, value in events:
            if (depth := depth + _NESTING.get(event, 0)) > _MAX_DEPTH:
                raise ijson.JSONError(_TOO_DEEP)
            if depth >= 0:
                task.event(event, value)
            if depth == 0:
                yield f"item {number}", task.value
                number, size, task = number + 1, 0, ijson.ObjectBuilder()
    except (ijson.JSONError, json.JSONDecodeError) as error:
        problem = f"is not JSON ({str(error)[:100]}); give {EXPECTED_JSON}"
        problem = TOO_LONG if size > MAX_TASK_CHARS else problem
        raise UsageError(f"{path} item {number} {problem}") from None
    finally:
        events.close()
