"""Chooses the reader for a source of tasks, by its type, its suffix and its first bytes."""

import os
from collections.abc import Collection, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import IO, Any, Literal

from rollout_transports.errors import UsageError

from .csv_files import DELIMITERS, read_csv
from .json_files import read_json_array, read_json_lines
from .tables import HUB_NAME, is_saved_dataset, read_dataset, read_parquet, read_table
from .user_files import as_text, decompress, explain_read_errors, first_bytes, open_seekable
from .values import Rows

MAX_FILE_BYTES = 2**30
MAX_LINES = 10_000_000

_Format = Literal["parquet", "csv", "array", "lines"]
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


def resolve_source(tasks: Any, folder: Path) -> Any:
    """Return the source with a relative path or local dataset resolved against `folder`."""
    if not isinstance(tasks, str):
        return tasks
    if not (named := HUB_NAME.fullmatch(tasks)):
        return folder / tasks
    local = folder / named["name"]
    return f"hf:{local}{tasks[named.end('name') :]}" if os.path.isdir(local) else tasks


def read_rows(tasks: object, *, reads_all: bool, meta: Collection[str]) -> Rows:
    """Yield the rows of any source. With `reads_all`, too long a file is refused at once."""
    if isinstance(tasks, str) and (named := HUB_NAME.fullmatch(tasks)):
        return read_dataset(tasks, **named.groupdict())
    if isinstance(tasks, str | PathLike):
        path = Path(tasks)
        if is_saved_dataset(path):
            return read_dataset(str(path), str(path), None, None)
        return _read_file(path, reads_all, meta)
    if (rows := read_table(tasks)) is not None:
        return rows
    if isinstance(tasks, Mapping) or not isinstance(tasks, Iterable):
        raise UsageError("tasks is a file or a list of reset arguments, such as [{'seed': 1}]")
    return ((f"item {number}", task) for number, task in enumerate(tasks, 1))


def _read_file(path: Path, reads_all: bool, meta: Collection[str]) -> Rows:
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder; name a file, or read its data files as hf:{path}")
    with open_seekable(path, MAX_FILE_BYTES) as raw:
        with explain_read_errors(path, "check that it is whole, or unpack it"):
            file, suffix = decompress(raw, path)
            file_format = _detect_format(first_bytes(file), suffix := suffix.lower(), path)
            counts_lines = file_format == "csv" or (file_format == "lines" and reads_all)
            if counts_lines or file is not raw:
                _check_size(file, path, MAX_LINES if counts_lines else MAX_FILE_BYTES)
        with as_text(file) as text:
            if file_format == "parquet":
                yield from read_parquet(file, path)
            elif file_format == "csv":
                yield from read_csv(text, path, suffix, meta)
            elif file_format == "array":
                yield from read_json_array(text, path)
            else:
                yield from read_json_lines(text, path)


def _detect_format(start: bytes, suffix: str, path: Path) -> _Format:
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise UsageError(f"{path} is a workbook; save the sheet as CSV UTF-8")
    if b"\0ustar" in start[256:262]:
        raise UsageError(f"{path} is a tar archive; unpack it, and name the file of tasks")
    if suffix == ".parquet" or start.startswith(b"PAR1\x15"):
        return "parquet"
    first = start.lstrip(b"\xef\xbb\xbf \t\r\n")[:1]
    if suffix in DELIMITERS or not (suffix in _JSON_SUFFIXES or first in b"[{"):
        return "csv"
    return "array" if first == b"[" else "lines"


def _check_size(file: IO[bytes], path: Path, max_lines: int) -> None:
    """Refuse a file that is too large before it is parsed, which would take far longer."""
    count = 0
    while chunk := file.read(2**20):
        if (count := count + max(chunk.count(b"\n"), chunk.count(b"\r"))) > max_lines:
            raise UsageError(f"{path} has over {MAX_LINES:,} lines; split it up")
        if file.tell() > MAX_FILE_BYTES:
            raise UsageError(f"{path} unpacks to over {MAX_FILE_BYTES // 2**20:,} MiB; split it up")
    file.seek(0)
