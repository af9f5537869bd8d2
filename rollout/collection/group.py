"""The episodes of one task."""

from dataclasses import dataclass
from typing import Any

from .episode import Episode


@dataclass(slots=True)
class Group:
    task: dict[str, Any]
    episodes: list[Episode]
