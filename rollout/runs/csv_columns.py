"""The one type of a CSV column, decided from all of its cells."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from rollout_transports.errors import UsageError

AS_TEXT = ":text"

_GAPS = ("NaN", "nan", "NA", "NULL", "null")  # how programs write a missing number
_EXPONENT = r"(?:[eE][+-]?\d{1,3})"
_KINDS = {
    "code": r"0\d[\d.]*|\d{1000,}",
    "whole": r"[+-]?(?:0|[1-9]\d{0,998})(?:\.00?)?",
    "point_or_group": r"[+-]?[1-9]\d{0,2}\.\d{3}",
    "comma_or_group": r"[+-]?[1-9]\d{0,2},\d{3}",
    "point": rf"[+-]?(?:\d+\.\d*|\.\d+){_EXPONENT}?|[+-]?\d+{_EXPONENT}",
    "comma": rf"[+-]?\d+,\d+{_EXPONENT}?",
    # Grouped digits, money, a percentage, or another sign.
    "formatted": r"[(+\-\u2212]?[$€£¥]?\s?-?(?:\d{1,3}(?:[,.'\u2019\s\xa0\u202f]\d{3})+|\d+)"
    r"(?:[.,]\d+)?[\s\xa0\u202f]?[%$€£¥]?\)?",
    "truth": r"(?i:true|false)",
    "gap": "|".join(_GAPS),
}
_KIND = re.compile("|".join(f"(?P<{kind}>{form})" for kind, form in _KINDS.items()), re.ASCII)


class Column:
    """`see` every cell that is not empty, then ask for the `reader`."""

    def __init__(self, heading: str) -> None:
        self.name = heading.removesuffix(AS_TEXT).rstrip()
        self._is_text = heading.endswith(AS_TEXT)
        self._counts: Counter[str] = Counter()
        self._first: dict[str, tuple[int, str]] = {}

    def see(self, row: int, cell: str) -> None:
        found = _KIND.fullmatch(cell.strip())
        kind = (found and found.lastgroup) or "text"
        self._counts[kind] += 1
        if kind not in self._first:
            self._first[kind] = row, cell[:40]

    def reader(self, source: str, delimiter: str) -> Callable[[str], Any]:
        """It gives None for an empty cell."""
        read = str if self._is_text else self._type(source, delimiter)
        gaps = ("",) if read is str else ("", *_GAPS)
        return lambda cell: None if cell.strip() in gaps else read(cell)

    def _type(self, source: str, delimiter: str) -> Callable[[str], Any]:
        counts = self._counts - Counter(gap=self._counts["gap"])
        kinds = counts.keys()
        if "code" in kinds:
            return str
        if kinds == {"truth"}:
            return lambda cell: cell.strip().lower() == "true"
        if 2 * counts["truth"] > counts.total():
            raise self._bad(source, kinds - {"truth"}, "is not TRUE or FALSE, as most cells are")
        if 2 * (counts["text"] + counts["truth"]) >= counts.total():
            return str
        if words := kinds & {"text", "truth"}:
            raise self._bad(source, words, "is not a number, as most cells are")
        if kinds == {"whole"}:
            return lambda cell: int(cell.partition(".")[0])
        # Spreadsheets write semicolons where the comma is the decimal mark.
        read = {"whole", "point", "point_or_group"}
        if delimiter == ";" and "point" not in kinds:
            read = {"whole", "comma", "comma_or_group"} if "comma" in kinds else {"whole"}
        if unclear := kinds - read:
            problem = "is not a plain number, or can be read in two ways"
            raise self._bad(source, unclear, problem, "write it like 1234 or 1.5")
        return lambda cell: float(cell.replace(",", "."))

    def _bad(
        self, source: str, kinds: set[str], problem: str, fix: str = "correct or empty it"
    ) -> UsageError:
        row, cell = min(self._first[kind] for kind in kinds)
        return UsageError(
            f"{source} row {row}, column {self.name!r}: {cell!r} {problem}; "
            f"{fix}, or head the column {self.name + AS_TEXT!r} to keep it as text"
        )
