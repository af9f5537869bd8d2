"""tinker-cookbook's RL loop on a pool. `Rollouts` makes the dataset, whose groups hold the envs."""

from ..extras import require

require("tinker_cookbook", extra="tinker")

from .dataset import Rollouts  # noqa: E402

__all__ = ["Rollouts"]
