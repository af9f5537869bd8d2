"""How a CSV file is laid out: its delimiter, and which row is the header."""

import csv
import itertools
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

_SAMPLE_LINES, _SAMPLE_CHARS = 500, 2**20
_SEP = re.compile(r'"?sep=([^"\r\n])"?[,;\s]*', re.IGNORECASE)
_NAME = re.compile(r"\s*+([^\W\d][\w ./()%#:-]{0,60})?\s*")


@dataclass(frozen=True)
class Layout:
    delimiter: str
    skip: int
    """Lines before the first row: 1 for `sep=`, which a spreadsheet does not show."""
    header_row: int
    header: list[str]
    titled: bool
    agreeing: int
    """How many rows of the sample are as wide as the header."""


def find_layout(lines: Iterator[str], usual: str) -> Layout | None:
    """None if there is no row. `usual` is the delimiter of a table with one column."""
    sample, size = [], 0
    for line in itertools.islice(lines, _SAMPLE_LINES):
        sample.append(line)
        if (size := size + len(line)) > _SAMPLE_CHARS:
            break
    if sample and (stated := _SEP.fullmatch(sample[0])):
        return _layout(sample[1:], stated[1], 1)
    plain = _layout(sample, usual, 0)
    layouts = [plain, *(_layout(sample, delimiter, 0) for delimiter in "\t;,")]
    wide = [each for each in layouts if each and len(each.header) > 1]
    return max(wide, key=lambda each: (each.agreeing, len(each.header)), default=plain)


def filled_width(row: list[str]) -> int:
    """Up to the last cell that is not empty."""
    width = len(row)
    while width and not row[width - 1].strip():
        width -= 1
    return width


def _layout(sample: list[str], delimiter: str, skip: int) -> Layout | None:
    numbered = enumerate(csv.reader(sample, delimiter=delimiter), 1)
    rows = [(number, row) for number, row in numbered if filled_width(row)]
    if not rows:
        return None
    # A title is narrower than the table, and has a row of names below it.
    widths = [filled_width(row) for _, row in rows]
    width = max(*statistics.multimode(widths), min(2, max(widths)))
    at = next(index for index, each in enumerate(widths) if each >= width)
    if width == 1:
        at = _below_title(rows)
    below = [len(row) == len(rows[at][1]) for _, row in rows[at + 1 :]]
    if 2 * sum(below) <= len(below) or not all(map(_NAME.fullmatch, rows[at][1])):
        at = 0
    number, header = rows[at]
    agreeing = sum(len(row) == len(header) for _, row in rows[at:])
    return Layout(delimiter, skip, number, header, at > 0, agreeing)


def _below_title(rows: list[tuple[int, list[str]]]) -> int:
    """With one column, a title is told by its form: phrases, a blank row, then a bare name."""
    for at, ((above, title), (number, row)) in enumerate(itertools.pairwise(rows[:4]), 1):
        if " " not in title[0].strip():
            break
        if number > above + 1 and row[0].isidentifier():
            return at
    return 0
