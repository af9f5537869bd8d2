"""Pass ten rooms by the door that each one's sign stands for. A wrong door ends the episode.

Only the last door pays, so random play is paid once in 59,049 episodes.
"""

import random
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from rollout_transports.messages import StepResult

from .base import BuiltinEnv, generator_for

ROOMS, DOORS = 10, 3
RIGHT_DOOR = dict(zip("ABCDEFGHIJKL", [2, 0, 1, 1, 2, 0, 0, 2, 1, 0, 1, 2], strict=True))


class DoorsAction(BaseModel, extra="forbid"):
    """Open door 0, 1 or 2. A sign always stands for the same door."""

    door: int = Field(ge=0, lt=DOORS)


async def best(episode: Any) -> dict[str, int]:
    """Open the right door."""
    return {"door": RIGHT_DOOR[episode.observation["sign"]]}


async def at_random(episode: Any) -> dict[str, int]:
    """Open any door."""
    return {"door": generator_for(episode).randrange(DOORS)}


def signs_for(seed: Any) -> list[str]:
    """Return the sign of each room."""
    return random.Random(seed).choices(list(RIGHT_DOOR), k=ROOMS)


class Doors(BuiltinEnv):
    action_model = DoorsAction
    policies: ClassVar[Mapping[str, Any]] = {"best": best, "random": at_random}
    reads = frozenset({"sign"})

    def reset(self, arguments: dict[str, Any]) -> StepResult:
        self._signs, self._room = signs_for(arguments.get("seed")), 0
        return StepResult({"room": 0, "sign": self._signs[0]})

    async def step(self, action: DoorsAction) -> StepResult:
        is_right = action.door == RIGHT_DOOR[self._signs[self._room]]
        self._room += is_right
        if is_right and self._room < ROOMS:
            return StepResult({"room": self._room, "sign": self._signs[self._room]}, 0.0)
        return StepResult({"room": self._room, "sign": None}, float(is_right), True)
