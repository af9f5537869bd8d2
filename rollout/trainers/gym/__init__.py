"""A Gymnasium vector env over a pool."""

from ..extras import require

require("gymnasium", extra="gym")

from .vector_env import PoolVectorEnv  # noqa: E402

__all__ = ["PoolVectorEnv"]
