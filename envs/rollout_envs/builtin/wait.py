"""An env that waits as long as it is told. It ends only if the reset gives a number of `steps`."""

from collections.abc import Mapping
from typing import Any, ClassVar

import anyio
from pydantic import BaseModel, Field

from rollout_transports.messages import StepResult

from .base import BuiltinEnv


class WaitAction(BaseModel, extra="forbid"):
    wait_seconds: float = Field(default=0, ge=0, le=3600)


async def wait_briefly(episode: Any) -> dict[str, float]:
    return {"wait_seconds": 0.01}


class Wait(BuiltinEnv):
    action_model = WaitAction
    policies: ClassVar[Mapping[str, Any]] = {"brief": wait_briefly}

    def reset(self, arguments: dict[str, Any]) -> StepResult:
        self._count, self._final_step = 0, arguments.get("steps")
        return StepResult({"waited_seconds": 0.0, "step_count": 0})

    async def step(self, action: WaitAction) -> StepResult:
        await anyio.sleep(action.wait_seconds)
        self._count += 1
        observation = {"waited_seconds": action.wait_seconds, "step_count": self._count}
        return StepResult(observation, None, self._count == self._final_step)
