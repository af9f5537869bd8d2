"""A stable-baselines3 `VecEnv` over a pool."""

from .. import require_library

require_library("stable_baselines3", extra="sb3")

from .vec_env import PoolVecEnv  # noqa: E402

__all__ = ["PoolVecEnv"]
