"""A compact set of episode ids."""

_SIDE = 32  # tiles of tasks by samples stay dense whichever of the two is large


class EpisodeSet:
    """A set of (cell, task index, sample), which takes a few bits for each member."""

    def __init__(self) -> None:
        self._tiles: dict[tuple[str, int, int], int] = {}

    def add(self, cell: str, task_index: int, sample: int) -> bool:
        """Add the episode, and return whether it is new."""
        tile, bit = _locate(cell, task_index, sample)
        bits = self._tiles.get(tile, 0)
        self._tiles[tile] = bits | bit
        return not bits & bit

    def has(self, cell: str, task_index: int, sample: int) -> bool:
        tile, bit = _locate(cell, task_index, sample)
        return bool(self._tiles.get(tile, 0) & bit)


def _locate(cell: str, task_index: int, sample: int) -> tuple[tuple[str, int, int], int]:
    (top, down), (left, across) = divmod(task_index, _SIDE), divmod(sample, _SIDE)
    return (cell, top, left), 1 << (down * _SIDE + across)
