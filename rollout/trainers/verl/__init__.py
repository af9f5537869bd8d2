"""Trains on an env with verl's V1 trainer.

`RolloutManager` runs in the trainer's process, and puts a `GroupPlayer` in each agent-loop worker.
"""

from .. import require_library

require_library("verl", extra="verl")

from .manager import RolloutManager, Rollouts  # noqa: E402

__all__ = ["RolloutManager", "Rollouts"]
