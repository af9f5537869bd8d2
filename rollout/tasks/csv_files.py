"""Reads tasks from CSV or TSV, as spreadsheets save them."""

import csv
import itertools
import math
import re
import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from decimal import Decimal
from pathlib import Path
from typing import IO, Any, NamedTuple

from rollout_transports.errors import UsageError

from .user_files import MAX_TASK_CHARS, explain_read_errors, read_lines
from .values import Rows, TableRow, require_unique_names

DELIMITERS = {".csv": ",", ".tsv": "\t"}
MAX_COLUMNS = 16_384

_SEP_DIRECTIVE = re.compile(r'"?sep=([^"\r\n])"?[,;\s]*', re.IGNORECASE)
_COLUMN_NAME = re.compile(r"\s*+([^\W\d][\w ./()%#:-]{0,60})?\s*")
_NUMBER = re.compile(r"[+-]?\d[\d.,]*")
_TOTALS_LABEL = re.compile(r"\s*(?=[A-Z])(?i:(grand |sub)?total[se]?|summe|gesamt):?\s*")
_MISSING = ("NaN", "nan", "NA", "NULL", "null")  # how programs write a missing number
_EXPONENT = r"(?:[eE][+-]?\d{1,3})"
_PATTERNS = {
    "code": r"0\d[\d.]*|.{1000,}",  # such as 007, which a number would not preserve
    "whole": r"[+-]?\d+(?:\.00?)?",
    "point_or_thousands": r"[+-]?[1-9]\d{0,2}\.\d{3}",  # 1.234 is 1234 in some locales
    "comma_or_thousands": r"[+-]?[1-9]\d{0,2},\d{3}",
    "point": rf"[+-]?(?:\d+\.\d*|\.\d+){_EXPONENT}?|[+-]?\d+{_EXPONENT}",
    "comma": rf"[+-]?\d+,\d+{_EXPONENT}?",
    "grouped": r"[+-]?\d{1,3}(?:[,.'\u2019 \xa0\u202f]\d{3})+(?:[.,]\d+)?",
    "boolean": r"(?i:true|false)",
    "missing": "|".join(_MISSING),
}
_KIND = re.compile("|".join(f"(?P<{kind}>{form})" for kind, form in _PATTERNS.items()), re.ASCII)
_NUMBER_KINDS = {"whole", "point", "point_or_thousands", "comma", "comma_or_thousands"}


class Column:
    """Infers a column's type without losing a digit. `add` each cell, then get the `parser`."""

    def __init__(self, heading: str, meta: Collection[str]) -> None:
        self.name = re.sub(r"\s*:(text|exact)$", "", heading)
        self.has_suffix = self.name != heading  # which turns off the checks on the heading
        self.counts: Counter[str] = Counter()
        self._is_text = heading.endswith(":text")
        self._is_meta = self.name in meta
        self._round_trips = True
        self._examples: dict[str, tuple[int, str]] = {}  # the first row and cell of each kind
        self._decimal_places: set[int] = set()
        self._sum = self._last = 0.0  # the sum leaves out the last cell

    def add(self, row: int, cell: str) -> None:
        """Classify one non-empty cell, which is in the given row of the file."""
        kind = found.lastgroup if (found := _KIND.fullmatch(plain := cell.strip())) else None
        number = _parse_number(plain) if kind in _NUMBER_KINDS else None
        if isinstance(number, float):  # a cell with more digits than a float holds stays text
            kind = kind if Decimal(str(number)) == Decimal(plain.replace(",", ".")) else None
        if kind == "point" and (places := plain.partition(".")[2]).isdecimal():
            self._decimal_places.add(len(places))
            if places.endswith("0"):
                self._examples.setdefault("padded", (row, cell[:40]))
        self._sum += self._last
        self._last = float(plain.replace(",", ".")) if number else 0.0
        self._round_trips &= number is not None and str(number) == cell
        self.counts[kind or "text"] += 1
        self._examples.setdefault(kind or "text", (row, cell[:40]))

    def ends_in_its_sum(self) -> bool:
        return self.counts.total() > 2 and self._last != 0 and math.isclose(self._last, self._sum)

    def parser(self, source: str, delimiter: str) -> Callable[[str], Any]:
        """Return a function from a cell to its value, which is `None` for an empty cell.

        Raises `UsageError` if a number in the column can be read in two ways.
        """
        parse = str if self._is_text else self._infer_parser(source, delimiter)
        missing = ("",) if parse is str else ("", *_MISSING)
        return lambda cell: None if cell.strip() in missing else parse(cell)

    def _infer_parser(self, source: str, delimiter: str) -> Callable[[str], Any]:
        def explain(kinds: set[str], problem: str) -> str:
            row, cell = min(self._examples[kind] for kind in kinds)
            return (
                f"{source} row {row}, column {self.name!r}: {cell!r} {problem}, "
                f"or head the column {self.name + ':text'!r} to keep it as text"
            )

        kinds = self.counts.keys() - {"missing"}
        if kinds == {"boolean"}:
            return lambda cell: cell.strip().lower() == "true"
        if self._is_meta:
            return _parse_number if self._round_trips else str
        if not kinds or kinds & {"code", "text", "boolean"}:
            if 0 < 2 * self.counts["text"] < self.counts.total() and "code" not in kinds:
                problem = explain({"text"}, "makes the whole column text; correct or empty it")
                if self.name == "seed":  # the seed "7" gives another problem than the seed 7
                    raise UsageError(problem)
                warnings.warn(problem, stacklevel=1)
            return str
        if kinds == {"whole"}:
            return lambda cell: int(cell.partition(".")[0])
        # Spreadsheets write semicolons where the comma is the decimal mark.
        clear = {"whole", "point", "point_or_thousands"}
        if delimiter == ";" and "point" not in kinds:
            clear = {"whole", "comma", "comma_or_thousands"} if "comma" in kinds else {"whole"}
        if unclear := kinds - clear:
            raise UsageError(explain(unclear, "can be read in two ways; write it like 1234 or 1.5"))
        if "padded" in self._examples and len(self._decimal_places) > 1:  # versions 3.9 and 3.10
            raise UsageError(explain({"padded"}, "would lose its last zero; remove the zero"))
        return _parse_number


def _parse_number(cell: str) -> int | float:
    return int(cell) if cell.strip().lstrip("+-").isdecimal() else float(cell.replace(",", "."))


class _Header(NamedTuple):
    """The header row that a file would have with one choice of delimiter."""

    delimiter: str
    row: int
    cells: list[str]
    has_title: bool
    matching_rows: int
    """How many of the file's first rows are as wide as the header."""


def read_csv(text: IO[str], path: Path, suffix: str, meta: Collection[str]) -> Rows:
    """Yield the rows. Types come from the whole file, so they are the same under any limit."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TASK_CHARS))
    sample, size = [], 0  # the first lines, from which the delimiter and the header are found
    for line in itertools.islice(read_lines(text, path), 500):
        sample.append(line)
        if (size := size + len(line)) > 2**20:
            break
    stated = _SEP_DIRECTIVE.fullmatch(sample[0]) if sample else None
    skip = 1 if stated else 0  # a spreadsheet does not show that line
    delimiters = stated[1] if stated else DELIMITERS.get(suffix, ",") + "\t;,"
    with explain_read_errors(path, "check its quotes"):
        headers = list(filter(None, (_find_header(sample[skip:], each) for each in delimiters)))
    if not headers:
        return
    wide = (each for each in headers if len(each.cells) > 1)
    header = max(wide, key=lambda each: (each.matching_rows, len(each.cells)), default=headers[0])
    where = f"{path} row {header.row}"
    if len(header.cells) == 1 and suffix not in DELIMITERS:
        raise UsageError(f"{where} is not JSON or a header; name a table of one column *.csv")
    columns = _parse_columns(header.cells, where, meta)
    _scan_cells(_data_rows(text, path, header, skip), columns, path, header)
    parsers = [
        (at, col.name, col.parser(str(path), header.delimiter)) for at, col in columns.items()
    ]
    if header.has_title:
        warnings.warn(f"{where} is read as the header, and those above it as a title", stacklevel=1)
    for number, row in _data_rows(text, path, header, skip):
        yield f"row {number}", TableRow({name: parse(row[at]) for at, name, parse in parsers})


def _find_header(sample: list[str], delimiter: str) -> _Header | None:
    """Return the first row, or the row of names below it if the first is only a title."""
    numbered = enumerate(csv.reader(sample, delimiter=delimiter), 1)
    if not (rows := [(number, row) for number, row in numbered if _width(row)]):
        return None
    widths = [_width(row) for _, row in rows]
    width = max(*statistics.multimode(widths), min(2, max(widths)))
    at = next(index for index, each in enumerate(widths) if each >= width)
    if width == 1:  # a title over one column is a phrase, then a blank row, then a one-word name
        at = next((index for index, (_, row) in enumerate(rows[:4]) if " " not in row[0]), 0)
        follows_blank_row = rows[at][0] > rows[at - 1][0] + 1
        at = at if follows_blank_row and rows[at][1][0].isidentifier() else 0
    as_wide = [len(row) == len(rows[at][1]) for _, row in rows[at + 1 :]]
    if 2 * sum(as_wide) <= len(as_wide) or not all(map(_COLUMN_NAME.fullmatch, rows[at][1])):
        at = 0
    matching_rows = sum(len(row) == len(rows[at][1]) for _, row in rows[at:])
    return _Header(delimiter, *rows[at], at > 0, matching_rows)


def _width(row: list[str]) -> int:
    """Count the cells up to the last one that is not empty."""
    return next((width for width in range(len(row), 0, -1) if row[width - 1].strip()), 0)


def _parse_columns(cells: list[str], where: str, meta: Collection[str]) -> dict[int, Column]:
    if _width(cells) > MAX_COLUMNS:
        raise UsageError(f"{where} has over {MAX_COLUMNS:,} columns; remove some")
    columns = {at: Column(name.strip(), meta) for at, name in enumerate(cells) if name.strip()}
    require_unique_names([column.name for column in columns.values()], where)
    for column in columns.values():
        if _NUMBER.fullmatch(name := column.name):
            raise UsageError(f"{where} has {name} for a column's name; add a header row of names")
        # An env ignores an argument that it does not know, and would play its default.
        is_caption = name[:1].isupper() or " " in name or "`" in name
        if is_caption and not (column.has_suffix or name in meta):
            usual = "_".join(re.findall(r"\w+", name[:100].lower()))
            raise UsageError(
                f"{where} has the heading {name[:100]!r}, but an env's argument is usually written "
                f"{usual!r}. Rename it, keep it from the env with "
                "--meta, or add ':exact' to send it as it is. If the row is a title, remove it"
            )
    return columns


def _data_rows(
    text: IO[str], path: Path, header: _Header, skip: int
) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows below the header, numbered as a spreadsheet shows them."""
    width = _width(header.cells)
    # Spaces belong to a cell, unless the header has them too.
    is_padded = any(name != name.strip() for name in header.cells[:width])
    source = itertools.islice(read_lines(text, path), skip, None)
    reader = csv.reader(source, delimiter=header.delimiter, skipinitialspace=is_padded, strict=True)
    number = 0
    try:
        for number, row in enumerate(reader, 1):
            is_repeated = width > 1 and row == header.cells  # in files that were concatenated
            if number <= header.row or is_repeated or not _width(row):
                continue
            if len(row) < width:
                raise UsageError(
                    f"{path} row {number} has {len(row)} of the header's {width} cells; "
                    f"remove the row, or add a {header.delimiter!r} for each empty cell"
                )
            yield number, [cell.strip() for cell in row] if is_padded else row
    except csv.Error as error:
        raise UsageError(
            f"{path} row {number + 1} is not CSV ({error}); "
            'close its quotes, and write a quote within them as ""'
        ) from None


def _scan_cells(
    rows: Iterator[tuple[int, list[str]]], columns: dict[int, Column], path: Path, header: _Header
) -> None:
    """Add each cell to its column. Refuse a cell in no column, and a row of totals."""
    number, cells, totals_row, has_words = 0, {}, None, True
    for number, row in rows:
        cells = {at: cell for at, cell in enumerate(row) if cell.strip()}
        for at, cell in cells.items():
            if at in columns:
                columns[at].add(number, cell)
            elif at or not cell.isdecimal():  # pandas and R number the rows, under no name
                raise UsageError(
                    f"{path} row {number}, column {at + 1} has no name in row {header.row}; "
                    f"name it, or quote a cell that holds {header.delimiter!r}"
                )
        label, *others = cells.values()
        has_words = any(map(str.isalpha, "".join(others)))
        if _TOTALS_LABEL.fullmatch(label) and others and not has_words:
            totals_row = number
    first = columns[start := min(columns)]
    # The last row may be totals under another label: it then has an empty cell, or the only
    # word in a column of numbers, and holds the sum of a column.
    stands_out = len(cells) < len(columns) or first.counts["text"] == 1
    stands_out &= not (has_words or _NUMBER.match(cells.get(start, "")))
    if stands_out and any(columns[at].ends_in_its_sum() for at in cells.keys() & columns.keys()):
        totals_row = number
    if totals_row and not first.has_suffix:
        raise UsageError(
            f"{path} row {totals_row} looks like a row of totals; remove it, "
            f"or if it is a task, head the first column {first.name + ':exact'!r}"
        )
