"""Tasks from CSV or TSV, as a spreadsheet saves them."""

import csv
import itertools
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from rollout_transports.errors import UsageError

from .csv_columns import Column
from .csv_layout import Layout, filled_width, find_layout
from .task_values import Rows, TableRow, check_names
from .user_files import MAX_TASK_CHARS, lines

DELIMITERS = {".csv": ",", ".tsv": "\t"}
MAX_COLUMNS = 16_384

_NUMBER = re.compile(r"[+-]?\d[\d.,]*")


def read_csv(text: IO[str], path: Path) -> Rows:
    """Types come from the whole file, so a task is the same however many are taken."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TASK_CHARS))
    try:
        layout = find_layout(lines(text, path), DELIMITERS.get(path.suffix.lower(), ","))
    except csv.Error as error:
        raise UsageError(f"{path} is not CSV ({error}); check its quotes") from None
    if layout is None:
        return
    columns = _columns(layout, path)
    for number, row in _rows(text, path, layout):
        for index, cell in enumerate(row):
            if not cell.strip():
                continue
            if index in columns:
                columns[index].see(number, cell)
            elif index or not cell.isdecimal():  # pandas and R number the rows, under no name
                raise UsageError(
                    f"{path} row {number}, column {index + 1} has no name in row "
                    f"{layout.header_row}; name it, or quote a cell that holds {layout.delimiter!r}"
                )
    readers = [(at, it.name, it.reader(str(path), layout.delimiter)) for at, it in columns.items()]
    if layout.titled:
        warnings.warn(
            f"{path}: row {layout.header_row} is read as the header, and those above it as a title",
            stacklevel=1,
        )
    for number, row in _rows(text, path, layout):
        yield f"row {number}", TableRow({name: read(row[at]) for at, name, read in readers})


def _columns(layout: Layout, path: Path) -> dict[int, Column]:
    where = f"{path} row {layout.header_row}"
    if filled_width(layout.header) > MAX_COLUMNS:
        raise UsageError(f"{where} has over {MAX_COLUMNS:,} columns; remove some")
    columns = {at: Column(name.strip()) for at, name in enumerate(layout.header) if name.strip()}
    names = [column.name for column in columns.values()]
    if len(layout.header) == 1 and path.suffix.lower() not in DELIMITERS:
        raise UsageError(f"{where} is not JSON or a header; name a table of one column *.csv")
    if number := next(filter(_NUMBER.fullmatch, names), None):
        raise UsageError(f"{where} has {number} for a column's name; add a header row of names")
    check_names(names, where)
    return columns


def _rows(text: IO[str], path: Path, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header, numbered as a spreadsheet shows them."""
    header, width = layout.header, filled_width(layout.header)
    # Spaces belong to a cell, unless the header has them too.
    spaced = any(name != name.strip() for name in header[:width])
    source = itertools.islice(lines(text, path), layout.skip, None)
    reader = csv.reader(source, delimiter=layout.delimiter, skipinitialspace=spaced, strict=True)
    number = 0
    try:
        for number, row in enumerate(reader, 1):
            if number <= layout.header_row or not filled_width(row):
                continue
            if width > 1 and row == header:  # files joined by cat
                continue
            if len(row) < width:
                raise UsageError(
                    f"{path} row {number} has {len(row)} of the header's {width} cells; "
                    f"remove the row, or add a {layout.delimiter!r} for each empty cell"
                )
            yield number, [cell.strip() for cell in row] if spaced else row
    except csv.Error as error:
        raise UsageError(
            f"{path} row {number + 1} is not CSV ({error}); "
            'close its quotes, and write a quote within them as ""'
        ) from None
