"""A turn's prompt, as the start of a list that the later turns of its episode add to."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any


class PromptIds(Sequence[int]):
    """It reads, compares and adds as a list does. A list for each would take quadratic room."""

    __slots__ = ("_ids", "_length")

    def __init__(self, ids: list[int]) -> None:
        self._ids, self._length = ids, len(ids)

    def followed_by(self, more: Sequence[int]) -> "PromptIds":
        is_latest = self._length == len(self._ids)
        ids = self._ids if is_latest else self.tolist()
        ids += more
        return PromptIds(ids)

    def tolist(self) -> list[int]:
        return self._ids[: self._length]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.tolist()[index]
        return self._ids[range(self._length)[index]]

    def __iter__(self) -> Iterator[int]:
        return islice(self._ids, self._length)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | PromptIds) and self.tolist() == list(other)

    def __add__(self, other: Sequence[int]) -> list[int]:
        return [*self, *other]

    def __radd__(self, other: Sequence[int]) -> list[int]:
        return [*other, *self]

    def __repr__(self) -> str:
        return repr(self.tolist())
