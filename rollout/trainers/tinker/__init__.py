"""Trains on an env with tinker-cookbook's RL loop. `Rollouts` makes the dataset for it."""

from .. import require_library

require_library("tinker_cookbook", extra="tinker")

from .dataset import Rollouts  # noqa: E402

__all__ = ["Rollouts"]
