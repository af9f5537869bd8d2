"""Presents an env as a Gymnasium vector env."""

from .. import require_library

require_library("gymnasium", extra="gym")

from .vector_env import PoolVectorEnv  # noqa: E402

__all__ = ["PoolVectorEnv"]
