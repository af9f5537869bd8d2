"""Reads a run directory, also while it is being written. Anything wrong is a `UsageError`."""

import json
import math
import mmap
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollout_transports.errors import UsageError, describe

from .format import EPISODES, FORMAT, MANIFEST, RETRIED, SPENT, Manifest, Row
from .migration import migrate_cell, migrate_row
from .retry import retry_is_biased

_SIDE = 32  # tiles of tasks by samples stay dense whichever of the two is large


class EpisodeSet:
    """A set of (cell, task index, sample), which takes a few bits for each member."""

    def __init__(self) -> None:
        self._tiles: dict[tuple[str, int, int], int] = {}

    def add(self, cell: str, task_index: int, sample: int) -> bool:
        """Add the episode, and return whether it is new."""
        tile, bit = _locate(cell, task_index, sample)
        bits = self._tiles.get(tile, 0)
        self._tiles[tile] = bits | bit
        return not bits & bit

    def has(self, cell: str, task_index: int, sample: int) -> bool:
        tile, bit = _locate(cell, task_index, sample)
        return bool(self._tiles.get(tile, 0) & bit)


def _locate(cell: str, task_index: int, sample: int) -> tuple[tuple[str, int, int], int]:
    (top, down), (left, across) = divmod(task_index, _SIDE), divmod(sample, _SIDE)
    return (cell, top, left), 1 << (down * _SIDE + across)


def read_manifest(directory: str | PathLike[str]) -> Manifest:
    """Return the directory's `run.json`, with the settings of older releases migrated."""
    path = Path(directory, MANIFEST)
    try:
        fields = _parse_json(path.read_bytes())
        found = fields.get("format") if isinstance(fields, dict) else None
        if type(found) is not int:
            raise ValueError('it has no "format" number')
        if found == FORMAT:
            manifest = Manifest.model_validate(fields)
            for cell in manifest.cells:
                migrate_cell(cell)
            return manifest
    except OSError as error:
        raise UsageError(
            f"cannot read {path} ({error.strerror}); give a directory that --out made"
        ) from None
    except ValueError as error:
        raise UsageError(
            f"{path} is damaged ({_describe_error(error)}); restore it from a copy"
        ) from None
    raise UsageError(f"{path} has format {found}, and this version reads {FORMAT}; upgrade rollout")


def read_spent(directory: Path) -> float:
    """Return the dollars that are known to have been spent, on unstored episodes too."""
    path = directory / SPENT
    try:
        if 0 <= (dollars := float(path.read_bytes() or 0)) < math.inf:
            return dollars
    except FileNotFoundError:
        return 0.0
    except (OSError, ValueError):
        pass
    raise UsageError(f"{path} is damaged; delete it, and only the stored episodes' cost will count")


def read_rows(directory: str | PathLike[str]) -> Iterator[Row]:
    """Yield each episode once, in the order written. If it has two lines, the first counts."""
    return (row for row, _ in read_lines(directory) if row is not None)


def read_lines(
    directory: str | PathLike[str], start: int = 0, seen: EpisodeSet | None = None
) -> Iterator[tuple[Row | None, bytes]]:
    """Yield each line's row and its bytes, from offset `start`. A partial last line is skipped.

    The row is `None` if the line is blank or repeats an episode. A caller that reads the file in
    parts passes the same `seen` each time.
    """
    parse, seen = _row_parser(Path(directory)), seen or EpisodeSet()
    path = Path(directory, EPISODES)
    try:
        with path.open("rb") as lines:
            lines.seek(start)
            for number, line in enumerate(lines, 1):
                try:
                    row = parse(line)
                except ValueError as error:
                    if not line.endswith(b"\n"):
                        return
                    lines.seek(0)
                    while lines.tell() < start:
                        number += lines.readline().endswith(b"\n")
                    raise UsageError(
                        f"{path} line {number} is damaged ({_describe_error(error)}); "
                        "delete that line, and a resume will play its episode again"
                    ) from None
                is_new = row and seen.add(row.cell, row.task_index, row.sample)
                yield row if is_new else None, line
    except FileNotFoundError:
        return  # the run was stopped before its first episode
    except OSError as error:
        raise UsageError(f"cannot read {path} ({error.strerror}); check the file") from None


def last_row(directory: Path) -> tuple[Row | None, int | None]:
    """Return the last row, and the size of the whole lines if a partial one may follow."""
    with (
        suppress(OSError, ValueError),
        (directory / EPISODES).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text,
    ):
        if row := _row_parser(directory)(text[text.rfind(b"\n", 0, -1) + 1 :]):
            return row, None
    last, intact = None, 0
    for row, line in read_lines(directory):
        last, intact = row or last, intact + len(line)
    return last, intact


def second_tries(directory: Path) -> EpisodeSet:
    """Return the episodes that were retried after a failure that they may have caused."""
    try:
        files = [(directory / name).stat() for name in (RETRIED, MANIFEST)]
    except FileNotFoundError:
        return EpisodeSet()
    return _second_tries(directory, *((it.st_ino, it.st_size, it.st_mtime_ns) for it in files))


@lru_cache(16)  # the viewer opens a directory again for each episode
def _second_tries(directory: Path, *versions: object) -> EpisodeSet:
    # Training plans no episodes, and sets rows aside when it restores a checkpoint.
    known = {cell.id: cell for cell in read_manifest(directory).cells if cell.episodes}
    found = EpisodeSet()
    for row, offset in read_retried(directory):
        cell = known.get(row.cell)  # or else it is no longer played
        if cell and offset >= cell.retried_from and retry_is_biased(row):
            shared = cell.settings.get("same_start")  # its samples are all played again
            for sample in range(cell.samples) if shared else [row.sample]:
                found.add(row.cell, row.task_index, sample)
    return found


def read_retried(directory: Path, start: int = 0) -> Iterator[tuple[Row, int]]:
    """Yield each row that was set aside, with the offset of its line, from offset `start`."""
    with suppress(FileNotFoundError), (directory / RETRIED).open("rb") as lines:
        offset = lines.seek(start)
        for line in lines:
            try:
                row = Row.model_validate(_parse_json(line))
            except ValueError:  # a torn line
                row = None
            if row:
                yield row, offset
            offset += len(line)


def _row_parser(directory: Path) -> Callable[[bytes], Row | None]:
    """Return a function that parses one of the directory's lines. A blank line gives `None`."""
    cells = {cell.id: cell for cell in read_manifest(directory).cells}
    retried = cache(partial(second_tries, directory))

    def parse(line: bytes) -> Row | None:
        if not line.removeprefix(b"\xef\xbb\xbf").strip():
            return None
        row = Row.model_validate(fields := _parse_json(line))
        if row.cell not in cells:  # a running job may have added it
            cells.update({cell.id: cell for cell in read_manifest(directory).cells})
        if (cell := cells.get(row.cell)) is None:
            raise ValueError(f"its cell is not in {MANIFEST}")
        if "rules" not in fields:
            migrate_row(row, cell, retried=retried().has(cell.id, row.task_index, row.sample))
        return row

    return parse


def _parse_json(raw: bytes) -> Any:
    # Not pydantic's parser, whose limit of 200 levels a reply may use up before a row wraps it.
    try:
        return json.loads(raw.decode("utf-8-sig"), parse_constant=str)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _describe_error(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not JSON: {error.msg}"
    return describe(error) if isinstance(error, ValidationError) else str(error)
