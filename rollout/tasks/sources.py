"""Which reader a source of tasks needs."""

import os
from collections.abc import Collection, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import IO, Any, Literal

from rollout_transports.errors import UsageError

from .csv_files import DELIMITERS, read_csv
from .json_files import read_json_array, read_json_lines
from .tables import HUB_NAME, is_saved, read_dataset, read_parquet, read_table
from .user_files import decoded, opened, reading, start_of, unpacked
from .values import Rows

MAX_FILE_BYTES = 2**30
MAX_LINES = 10_000_000

_JSON = (".json", ".jsonl", ".ndjson")


def located(tasks: Any, folder: Path) -> Any:
    """The same source, for one that was named in a file in `folder`."""
    if not isinstance(tasks, str):
        return tasks
    if not (named := HUB_NAME.fullmatch(tasks)):
        return folder / tasks
    local = folder / named["name"]
    return f"hf:{local}{tasks[named.end('name') :]}" if os.path.isdir(local) else tasks


def read_tasks(tasks: object, *, whole: bool, meta: Collection[str]) -> Rows:
    """`whole` says that every task is wanted, so that too many can be refused at once."""
    if isinstance(tasks, str) and (named := HUB_NAME.fullmatch(tasks)):
        return read_dataset(tasks, **named.groupdict())
    if isinstance(tasks, str | PathLike):
        path = Path(tasks)
        if is_saved(path):
            return read_dataset(str(path), str(path), None, None)
        return _file(path, whole, meta)
    if (rows := read_table(tasks)) is not None:
        return rows
    if isinstance(tasks, Mapping) or not isinstance(tasks, Iterable):
        raise UsageError("tasks is a file or a list of reset arguments, such as [{'seed': 1}]")
    return ((f"item {number}", task) for number, task in enumerate(tasks, 1))


def _file(path: Path, whole: bool, meta: Collection[str]) -> Rows:
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder; name a file, or read its data files as hf:{path}")
    with opened(path, MAX_FILE_BYTES) as packed:
        with reading(path, "check that it is whole, or unpack it"):
            file, suffix = unpacked(packed, path)
            form = _form(start_of(file), suffix := suffix.lower(), path)
            counts_lines = form == "csv" or (form == "lines" and whole)
            if counts_lines or file is not packed:
                _check_size(file, path, MAX_LINES if counts_lines else MAX_FILE_BYTES)
        with decoded(file) as text:
            if form == "parquet":
                yield from read_parquet(file, path)
            elif form == "csv":
                yield from read_csv(text, path, suffix, meta)
            else:
                yield from (read_json_array if form == "array" else read_json_lines)(text, path)


def _form(start: bytes, suffix: str, path: Path) -> Literal["parquet", "csv", "array", "lines"]:
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise UsageError(f"{path} is a workbook; save the sheet as CSV UTF-8")
    if b"\0ustar" in start[256:262]:
        raise UsageError(f"{path} is a tar archive; unpack it, and name the file of tasks")
    if suffix == ".parquet" or start.startswith(b"PAR1\x15"):
        return "parquet"
    first = start.lstrip(b"\xef\xbb\xbf \t\r\n")[:1]
    if suffix in DELIMITERS or not (suffix in _JSON or first in b"[{"):
        return "csv"
    return "array" if first == b"[" else "lines"


def _check_size(file: IO[bytes], path: Path, most_lines: int) -> None:
    """Before any parsing, which is far slower. Nothing is kept, in memory or on disk."""
    count = 0
    while chunk := file.read(2**20):
        if (count := count + max(chunk.count(b"\n"), chunk.count(b"\r"))) > most_lines:
            raise UsageError(f"{path} has over {MAX_LINES:,} lines; split it up")
        if file.tell() > MAX_FILE_BYTES:
            raise UsageError(f"{path} unpacks to over {MAX_FILE_BYTES // 2**20:,} MiB; split it up")
    file.seek(0)
