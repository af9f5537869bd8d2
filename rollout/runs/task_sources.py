"""Which reader a source of tasks needs."""

import os
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from rollout_transports.errors import UsageError

from .task_csv import DELIMITERS, read_csv
from .task_json import read_json
from .task_tables import HUB_NAME, is_saved, read_dataset, read_parquet, read_table
from .task_values import Rows
from .user_files import count_lines, decoded, opened

MAX_FILE_BYTES = 2**30
MAX_LINES = 10_000_000

_JSON = (".json", ".jsonl", ".ndjson")
_UNREAD = {
    b"PK\x03\x04": "a workbook or a zip file; save the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "a workbook; save the sheet as CSV UTF-8",
    b"\x1f\x8b": "compressed; unpack it, or pipe it in, as in --tasks <(zcat FILE)",
}


def located(tasks: Any, folder: Path) -> Any:
    """The same source, for one that was named in a file in `folder`."""
    if not isinstance(tasks, str):
        return tasks
    if not (named := HUB_NAME.fullmatch(tasks)):
        return folder / tasks
    local = folder / named["name"]
    return f"hf:{local}{tasks[named.end('name') :]}" if os.path.isdir(local) else tasks


def read_tasks(tasks: object, *, whole: bool) -> Rows:
    """`whole` says that every task is wanted, so that too many can be refused at once."""
    if isinstance(tasks, str) and (named := HUB_NAME.fullmatch(tasks)):
        return read_dataset(tasks, **named.groupdict())
    if isinstance(tasks, str | PathLike):
        path = Path(tasks)
        if is_saved(path):
            return read_dataset(str(path), str(path), None, None)
        return _file(path, whole)
    if (rows := read_table(tasks)) is not None:
        return rows
    if isinstance(tasks, Mapping) or not isinstance(tasks, Iterable):
        raise UsageError("tasks is a file or a list of reset arguments, such as [{'seed': 1}]")
    return ((f"item {number}", task) for number, task in enumerate(tasks, 1))


def _file(path: Path, whole: bool) -> Rows:
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder; name a file, or read its data files as hf:{path}")
    suffix = path.suffix.lower()
    with opened(path, MAX_FILE_BYTES) as file:
        start = file.read(4096)
        file.seek(0)
        for mark, problem in _UNREAD.items():
            if start.startswith(mark):
                raise UsageError(f"{path} is {problem}")
        if suffix == ".parquet" or start.startswith(b"PAR1\x15"):
            yield from read_parquet(file, path)
            return
        first = start.lstrip(b"\xef\xbb\xbf \t\r\n")[:1]
        is_json = suffix in _JSON or (first in b"[{" and suffix not in DELIMITERS)
        if (not is_json or (whole and first != b"[")) and count_lines(file) > MAX_LINES:
            raise UsageError(f"{path} has over {MAX_LINES:,} lines; split it up")
        with decoded(file) as text:
            yield from (read_json if is_json else read_csv)(text, path)
