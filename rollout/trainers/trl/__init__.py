"""Trains on an env with TRL's GRPO trainers.

`Rollouts` is a `rollout_func`, `ToolEnvs` an `environment_factory`, and `RolloutLoop` the loop of
the async trainer. Only `shim` uses trl's private parts.
"""

from .. import require_library

require_library("trl", extra="trl")

from .shim import check_version  # noqa: E402

check_version()

from .async_loop import RolloutLoop  # noqa: E402
from .rollout_func import Rollouts  # noqa: E402
from .tool_envs import ToolEnvs  # noqa: E402

__all__ = ["RolloutLoop", "Rollouts", "ToolEnvs"]
