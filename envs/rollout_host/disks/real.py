"""The disk of a vector env's Gymnasium envs, whose videos and logs must outlast their processes."""

from pathlib import Path

from .base import Disk


class RealDisk(Disk):
    """Makes nothing private, so every process reads and writes the machine's own files."""

    kind = "real"

    def add_layer(self, *, is_trial: bool = False) -> None:
        pass

    def copy_layer(self) -> None:
        pass

    def fork_obstacle(self) -> str | None:
        return None

    def is_private(self, path: str) -> bool:
        return False

    def check(self, request: bytes) -> None:
        pass

    def written(self) -> dict[str, Path | None]:
        return {}

    def mark_start(self) -> None:
        pass
