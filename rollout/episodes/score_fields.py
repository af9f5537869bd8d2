"""The fields of a reply that are named like a score."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

_SCORE = re.compile(r"_(scores?|rewards?|returns|grade|accuracy|(episode|total)_return|pass_rate)_")
_LIMIT = re.compile(r"_(max|maximum|min|minimum|possible|threshold|target|weights?)_")
_LONGEST_LIST = 4  # a score for each player; a longer list is a history or an array
_MOST_FIELDS = 2000


def score_fields(value: dict[str, Any]) -> dict[str, float]:
    """The numbers that are named like a score, by dotted path."""
    return {
        path: number
        for path, number in islice(numbers_in(value, ()), _MOST_FIELDS)
        if _SCORE.search(words := words_of(path)) and not _LIMIT.search(words)
    }


def words_of(path: str) -> str:
    """`info.finalScore` is `_info_final_score_`."""
    return "_" + re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", path).lower() + "_"


def numbers_in(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, item in value.items():
            if key and "." not in key:  # no path can name those keys
                yield from numbers_in(item, (*path, key))
    elif isinstance(value, list) and len(value) <= _LONGEST_LIST:
        for index, item in enumerate(value):
            yield from numbers_in(item, (*path, str(index)))
    elif type(value) in (int, float) and abs(value) < 1e300:  # which NaN is not
        yield ".".join(path), value
