"""Tasks from CSV or TSV, as a spreadsheet saves them."""

import csv
import itertools
import re
import statistics
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from rollout_transports.errors import UsageError

from .csv_columns import Column
from .user_files import MAX_TASK_CHARS, lines, reading
from .values import Rows, TableRow, check_names

DELIMITERS = {".csv": ",", ".tsv": "\t"}
MAX_COLUMNS = 16_384

_SEP = re.compile(r'"?sep=([^"\r\n])"?[,;\s]*', re.IGNORECASE)
_NAME = re.compile(r"\s*+([^\W\d][\w ./()%#:-]{0,60})?\s*")
_NUMBER = re.compile(r"[+-]?\d[\d.,]*")
_TOTAL = re.compile(r"\s*(?=[A-Z])(?i:(grand |sub)?total[se]?|summe|gesamt):?\s*")


class _Header(NamedTuple):
    delimiter: str
    row: int
    cells: list[str]
    has_title: bool
    agreeing: int
    """How many of the file's first rows are as wide as it is."""


def read_csv(text: IO[str], path: Path, suffix: str, meta: Collection[str]) -> Rows:
    """Types come from the whole file, so a task is the same however many are taken."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TASK_CHARS))
    sample, size = [], 0
    for line in itertools.islice(lines(text, path), 500):
        sample.append(line)
        if (size := size + len(line)) > 2**20:
            break
    stated = _SEP.fullmatch(sample[0]) if sample else None
    skip = 1 if stated else 0  # a spreadsheet does not show that line
    delimiters = stated[1] if stated else DELIMITERS.get(suffix, ",") + "\t;,"
    with reading(path, "check its quotes"):
        found = [it for each in delimiters if (it := _header(sample[skip:], each))]
    if not found:
        return
    wide = (each for each in found if len(each.cells) > 1)
    header = max(wide, key=lambda each: (each.agreeing, len(each.cells)), default=found[0])
    where = f"{path} row {header.row}"
    if len(header.cells) == 1 and suffix not in DELIMITERS:
        raise UsageError(f"{where} is not JSON or a header; name a table of one column *.csv")
    columns = _columns(header.cells, where, meta)
    _survey(_rows(text, path, header, skip), columns, path, header)
    readers = [(at, it.name, it.reader(str(path), header.delimiter)) for at, it in columns.items()]
    if header.has_title:
        warnings.warn(f"{where} is read as the header, and those above it as a title", stacklevel=1)
    for number, row in _rows(text, path, header, skip):
        yield f"row {number}", TableRow({name: read(row[at]) for at, name, read in readers})


def _header(sample: list[str], delimiter: str) -> _Header | None:
    """The first row, unless it is a title: narrower than the table, with names below it."""
    numbered = enumerate(csv.reader(sample, delimiter=delimiter), 1)
    if not (rows := [(number, row) for number, row in numbered if _width(row)]):
        return None
    widths = [_width(row) for _, row in rows]
    width = max(*statistics.multimode(widths), min(2, max(widths)))
    at = next(index for index, each in enumerate(widths) if each >= width)
    if width == 1:  # here a title is known by its form: phrases, a blank row, then a bare name
        at = next((index for index, (_, row) in enumerate(rows[:4]) if " " not in row[0]), 0)
        at *= rows[at][0] > rows[at - 1][0] + 1 and rows[at][1][0].isidentifier()
    below = [len(row) == len(rows[at][1]) for _, row in rows[at + 1 :]]
    if 2 * sum(below) <= len(below) or not all(map(_NAME.fullmatch, rows[at][1])):
        at = 0
    agreeing = sum(len(row) == len(rows[at][1]) for _, row in rows[at:])
    return _Header(delimiter, *rows[at], at > 0, agreeing)


def _width(row: list[str]) -> int:
    """Up to the last cell that is not empty."""
    return next((width for width in range(len(row), 0, -1) if row[width - 1].strip()), 0)


def _columns(cells: list[str], where: str, meta: Collection[str]) -> dict[int, Column]:
    if _width(cells) > MAX_COLUMNS:
        raise UsageError(f"{where} has over {MAX_COLUMNS:,} columns; remove some")
    columns = {at: Column(name.strip(), meta) for at, name in enumerate(cells) if name.strip()}
    check_names([column.name for column in columns.values()], where)
    for column in columns.values():
        if _NUMBER.fullmatch(name := column.name):
            raise UsageError(f"{where} has {name} for a column's name; add a header row of names")
        # An env ignores an argument that it does not know, and would play its default.
        is_a_caption = name[:1].isupper() or " " in name or "`" in name
        if is_a_caption and not (column.is_marked or name in meta):
            usual = "_".join(re.findall(r"\w+", name[:100].lower()))
            raise UsageError(
                f"{where} has the heading {name[:100]!r}, but an env's argument is usually written "
                f"{usual!r}. Rename it, keep it from the env with "
                "--meta, or add ':exact' to send it as it is. If the row is a title, remove it"
            )
    return columns


def _rows(text: IO[str], path: Path, header: _Header, skip: int) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header, numbered as a spreadsheet shows them."""
    width = _width(header.cells)
    # Spaces belong to a cell, unless the header has them too.
    spaced = any(name != name.strip() for name in header.cells[:width])
    source = itertools.islice(lines(text, path), skip, None)
    reader = csv.reader(source, delimiter=header.delimiter, skipinitialspace=spaced, strict=True)
    number = 0
    try:
        for number, row in enumerate(reader, 1):
            is_repeated = width > 1 and row == header.cells  # in files joined by cat
            if number <= header.row or is_repeated or not _width(row):
                continue
            if len(row) < width:
                raise UsageError(
                    f"{path} row {number} has {len(row)} of the header's {width} cells; "
                    f"remove the row, or add a {header.delimiter!r} for each empty cell"
                )
            yield number, [cell.strip() for cell in row] if spaced else row
    except csv.Error as error:
        raise UsageError(
            f"{path} row {number + 1} is not CSV ({error}); "
            'close its quotes, and write a quote within them as ""'
        ) from None


def _survey(
    rows: Iterator[tuple[int, list[str]]], columns: dict[int, Column], path: Path, header: _Header
) -> None:
    """Show each cell to its column, and refuse a row that is no task."""
    number, cells, totals, has_words = 0, {}, None, True
    for number, row in rows:
        cells = {at: cell for at, cell in enumerate(row) if cell.strip()}
        for at, cell in cells.items():
            if at in columns:
                columns[at].see(number, cell)
            elif at or not cell.isdecimal():  # pandas and R number the rows, under no name
                raise UsageError(
                    f"{path} row {number}, column {at + 1} has no name in row {header.row}; "
                    f"name it, or quote a cell that holds {header.delimiter!r}"
                )
        label, *others = cells.values()
        has_words = any(map(str.isalpha, "".join(others)))
        if _TOTAL.fullmatch(label) and others and not has_words:
            totals = number
    first = columns[start := min(columns)]
    # Under any other label, totals have a gap, or put the only word in a column of numbers.
    is_odd = len(cells) < len(columns) or first.counts["text"] == 1
    is_odd &= not (has_words or _NUMBER.match(cells.get(start, "")))
    if is_odd and any(columns[at].ends_in_its_sum() for at in cells.keys() & columns.keys()):
        totals = number
    if totals and not first.is_marked:
        raise UsageError(
            f"{path} row {totals} looks like a row of totals; remove it, "
            f"or if it is a task, head the first column {first.name + ':exact'!r}"
        )
