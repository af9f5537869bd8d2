"""verl's V1 trainer on a pool.

`RolloutManager` runs in the trainer's process, and puts a `Player` in each agent-loop worker.
"""

from ..extras import require

require("verl", extra="verl")

from .manager import RolloutManager, Rollouts  # noqa: E402

__all__ = ["RolloutManager", "Rollouts"]
