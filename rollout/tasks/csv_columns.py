"""Infers a CSV column's type from all of its cells, so that no digit is lost."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection
from decimal import Decimal
from typing import Any

from rollout_transports.errors import UsageError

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
    """Collects the kinds of cell in a column. `add` each non-empty cell, then get the `parser`."""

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
