"""Keeps an episode's responses, for `previous_response_id` and for references to their items."""

from typing import Any

from pydantic_core import to_json

from ..completion import read_body
from .call import CallFailed
from .reading import Json

MAX_STORED_BYTES = 256 * 2**20
_START = -1


class StoredResponses:
    """A tree of items, so a history is kept once even if the agent sends it whole each time."""

    def __init__(self) -> None:
        self._nodes: list[tuple[int, bytes]] = []  # each has its parent's index, and an item
        self._indexes: dict[tuple[int, bytes], int] = {}
        self._ids: dict[str, int] = {}  # of an item, or of a response for its last item
        self._bytes = 0

    def add(
        self, response_id: str, previous: str | None, given: list[Any], output: list[Json]
    ) -> None:
        """Keep a response with the items that it was `given`, unless the store is full."""
        if self._bytes > MAX_STORED_BYTES:
            return
        index = self._index_of(previous) if previous else _START
        for item in given:
            index = self._child(index, item)
        for item in output:
            index = self._ids[item["id"]] = self._child(index, item)
        self._ids[response_id] = index

    def history(self, response_id: str) -> list[Any]:
        """Return the items up to the end of a response. Raises `CallFailed` if it is not kept."""
        items, index = [], self._index_of(response_id)
        while index != _START:
            index, item = self._nodes[index]
            items.append(read_body(item))
        return items[::-1]

    def item(self, item_id: str) -> Any:
        """Return an item of a response. Raises `CallFailed` if it is not kept."""
        return read_body(self._nodes[self._index_of(item_id)][1])

    def _child(self, parent: int, item: Json) -> int:
        node = parent, to_json(item)
        if (index := self._indexes.setdefault(node, len(self._nodes))) == len(self._nodes):
            self._nodes.append(node)
            self._bytes += len(node[1])
        return index

    def _index_of(self, given_id: str) -> int:
        if given_id not in self._ids:
            raise CallFailed(
                f"{given_id[:80]!r} was not found; send the whole history. A response is kept "
                f"for its own episode, unless store is false, up to {MAX_STORED_BYTES >> 20} MiB",
                code="previous_response_not_found",
            )
        return self._ids[given_id]
