"""Finds the earlier sequences that a new one begins with, without comparing it to each."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(slots=True)
class _Node(Generic[T]):
    edge: list[int]
    """The numbers that lead here from the parent."""
    source: T | None
    """The value of the first sequence that had all of the edge."""
    children: "dict[int, _Node[T]]" = field(default_factory=dict)
    values: list[T] = field(default_factory=list)


class PrefixTree(Generic[T]):
    """Values, each under a sequence of numbers. An operation takes time linear in its sequence."""

    def __init__(self) -> None:
        self._root = _Node[T]([], None)

    def add(self, sequence: list[int], value: T) -> None:
        node, at = self._path(sequence)[-1]
        if at < len(sequence) and (child := node.children.get(sequence[at])):
            count = shared_length(child.edge, sequence[at:])
            upper = _Node(child.edge[:count], child.source, {child.edge[count]: child})
            node.children[sequence[at]], child.edge = upper, child.edge[count:]
            node, at = upper, at + count
        if at < len(sequence):
            node = node.children.setdefault(sequence[at], _Node(sequence[at:], value))
        node.values.append(value)

    def prefixes_of(self, sequence: list[int]) -> Iterator[list[T]]:
        """Yield the values under each prefix, longest first. The caller may remove some."""
        return (node.values for node, _ in reversed(self._path(sequence)) if node.values)

    def most_alike(self, sequence: list[int]) -> tuple[T | None, int]:
        """Return the value of a sequence that shares the longest prefix, and that length."""
        node, at = self._path(sequence)[-1]
        if at < len(sequence) and (child := node.children.get(sequence[at])):
            return child.source, at + shared_length(child.edge, sequence[at:])
        return node.source, at

    def _path(self, sequence: list[int]) -> list[tuple[_Node[T], int]]:
        """Return the nodes whose whole edge the sequence follows, each with its depth."""
        node, at, path = self._root, 0, [(self._root, 0)]
        while at < len(sequence) and (child := node.children.get(sequence[at])):
            if sequence[at : at + len(child.edge)] != child.edge:
                break
            node, at = child, at + len(child.edge)
            path.append((node, at))
        return path


def shared_length(one: list[int], other: list[int]) -> int:
    """Return the length of the longest prefix of both lists."""
    if other[: len(one)] == one:
        return len(one)
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (ours, theirs) in pairs if ours != theirs), len(other))
