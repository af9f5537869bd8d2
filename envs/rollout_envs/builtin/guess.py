"""Guess a number from 1 to 100 in seven turns, told each time whether it is higher or lower."""

import random
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import BaseModel

from rollout_transports.messages import StepResult

from .base import BuiltinEnv, generator_for

_HIGHEST = 100
_TURNS = 7  # just enough for halving to win every game


class GuessAction(BaseModel, extra="forbid"):
    """Find the secret number, which is between low and high."""

    guess: int


async def best(episode: Any) -> dict[str, int]:
    """Halve the range."""
    return {"guess": (episode.observation["low"] + episode.observation["high"]) // 2}


async def at_random(episode: Any) -> dict[str, int]:
    """Guess any number that is still possible."""
    low, high = episode.observation["low"], episode.observation["high"]
    return {"guess": generator_for(episode).randint(low, high)}


class Guess(BuiltinEnv):
    action_model = GuessAction
    policies: ClassVar[Mapping[str, Any]] = {"best": best, "random": at_random}
    reads = frozenset({"low", "high"})

    def reset(self, arguments: dict[str, Any]) -> StepResult:
        self._secret = random.Random(arguments.get("seed")).randint(1, _HIGHEST)
        self._low, self._high, self._turns_left = 1, _HIGHEST, _TURNS
        return StepResult(self._observe("guess the number"))

    async def step(self, action: GuessAction) -> StepResult:
        self._turns_left -= 1
        if action.guess == self._secret:
            return StepResult(self._observe("correct"), 1.0, True)
        if action.guess < self._secret:
            hint, self._low = "higher", max(self._low, action.guess + 1)
        else:
            hint, self._high = "lower", min(self._high, action.guess - 1)
        return StepResult(self._observe(hint), 0.0, self._turns_left == 0)

    def _observe(self, hint: str) -> dict[str, Any]:
        return {"hint": hint, "low": self._low, "high": self._high, "turns_left": self._turns_left}
