"""The one type of a CSV column, decided from all of its cells so that no digit is lost."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection
from decimal import Decimal
from typing import Any

from rollout_transports.errors import UsageError

_GAPS = ("NaN", "nan", "NA", "NULL", "null")  # how programs write a missing number
_EXPONENT = r"(?:[eE][+-]?\d{1,3})"
_KINDS = {
    "code": r"0\d[\d.]*|.{1000,}",
    "whole": r"[+-]?\d+(?:\.00?)?",
    "point_or_group": r"[+-]?[1-9]\d{0,2}\.\d{3}",
    "comma_or_group": r"[+-]?[1-9]\d{0,2},\d{3}",
    "point": rf"[+-]?(?:\d+\.\d*|\.\d+){_EXPONENT}?|[+-]?\d+{_EXPONENT}",
    "comma": rf"[+-]?\d+,\d+{_EXPONENT}?",
    "grouped": r"[+-]?\d{1,3}(?:[,.'\u2019 \xa0\u202f]\d{3})+(?:[.,]\d+)?",
    "truth": r"(?i:true|false)",
    "gap": "|".join(_GAPS),
}
_KIND = re.compile("|".join(f"(?P<{kind}>{form})" for kind, form in _KINDS.items()), re.ASCII)
_NUMBERS = {"whole", "point", "point_or_group", "comma", "comma_or_group"}


class Column:
    """Call `see` for every cell that is not empty, and then ask for the `reader`."""

    def __init__(self, heading: str, meta: Collection[str]) -> None:
        self.name = re.sub(r"\s*:(text|exact)$", "", heading)
        self.is_marked = self.name != heading
        self.counts: Counter[str] = Counter()
        self._is_text = heading.endswith(":text")
        self._is_meta = self.name in meta
        self._prints_back = True
        self._first: dict[str, tuple[int, str]] = {}
        self._places: set[int] = set()
        self._sum = self._last = 0.0

    def see(self, row: int, cell: str) -> None:
        kind = found.lastgroup if (found := _KIND.fullmatch(plain := cell.strip())) else None
        number = _number(plain) if kind in _NUMBERS else None
        if isinstance(number, float):
            kind = kind if Decimal(str(number)) == Decimal(plain.replace(",", ".")) else None
        if kind == "point" and (places := plain.partition(".")[2]).isdecimal():
            self._places.add(len(places))
            if places.endswith("0"):
                self._first.setdefault("padded", (row, cell[:40]))
        self._sum += self._last
        self._last = float(plain.replace(",", ".")) if number else 0.0
        self._prints_back &= number is not None and str(number) == cell
        self.counts[kind or "text"] += 1
        self._first.setdefault(kind or "text", (row, cell[:40]))

    def ends_in_its_sum(self) -> bool:
        return self.counts.total() > 2 and self._last != 0 and math.isclose(self._last, self._sum)

    def reader(self, source: str, delimiter: str) -> Callable[[str], Any]:
        """It gives None for an empty cell."""
        read = str if self._is_text else self._type(source, delimiter)
        gaps = ("",) if read is str else ("", *_GAPS)
        return lambda cell: None if cell.strip() in gaps else read(cell)

    def _type(self, source: str, delimiter: str) -> Callable[[str], Any]:
        def about(kinds: set[str], problem: str) -> str:
            row, cell = min(self._first[kind] for kind in kinds)
            return (
                f"{source} row {row}, column {self.name!r}: {cell!r} {problem}, "
                f"or head the column {self.name + ':text'!r} to keep it as text"
            )

        kinds = self.counts.keys() - {"gap"}
        if kinds == {"truth"}:
            return lambda cell: cell.strip().lower() == "true"
        if self._is_meta:
            return _number if self._prints_back else str
        if not kinds or kinds & {"code", "text", "truth"}:
            if 0 < 2 * self.counts["text"] < self.counts.total() and "code" not in kinds:
                problem = about({"text"}, "makes the whole column text; correct or empty it")
                if self.name == "seed":  # "7" deals another problem than 7
                    raise UsageError(problem)
                warnings.warn(problem, stacklevel=1)
            return str
        if kinds == {"whole"}:
            return lambda cell: int(cell.partition(".")[0])
        # Spreadsheets write semicolons where the comma is the decimal mark.
        clear = {"whole", "point", "point_or_group"}
        if delimiter == ";" and "point" not in kinds:
            clear = {"whole", "comma", "comma_or_group"} if "comma" in kinds else {"whole"}
        if unclear := kinds - clear:
            raise UsageError(about(unclear, "can be read in two ways; write it like 1234 or 1.5"))
        if "padded" in self._first and len(self._places) > 1:  # as the versions 3.9 and 3.10 are
            raise UsageError(about({"padded"}, "would lose its last zero; remove the zero"))
        return _number


def _number(cell: str) -> int | float:
    return int(cell) if cell.strip().lstrip("+-").isdecimal() else float(cell.replace(",", "."))
