"""Answer three colours, each with the word that goes with it. A tiny model learns it in seconds."""

import random
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from rollout_transports.messages import StepResult

from ..adapters.adapter import Adapter
from .base import BuiltinEnv, generator_for

ANSWERS = {"red": "cherry", "green": "grass", "blue": "sky", "yellow": "lemon"}
_CUES, _WORDS = list(ANSWERS), sorted(ANSWERS.values())
_TURNS = 3


class CueAction(BaseModel, extra="forbid"):
    """Answer the colour."""

    word: str = Field(description=f"One of {', '.join(_WORDS)}.")


async def best(episode: Any) -> dict[str, str]:
    return {"word": ANSWERS[episode.observation["cue"]]}


async def at_random(episode: Any) -> dict[str, str]:
    return {"word": generator_for(episode).choice(_WORDS)}


class Cue(BuiltinEnv):
    action_model = CueAction
    adapter = "rollout_envs.builtin.cue:CueAdapter"
    policies: ClassVar[Mapping[str, Any]] = {"best": best, "random": at_random}
    reads = frozenset({"cue"})

    def reset(self, arguments: dict[str, Any]) -> StepResult:
        self._cues = random.Random(arguments.get("seed")).choices(_CUES, k=_TURNS + 1)
        self._turn = 0
        return StepResult(self._observe())

    async def step(self, action: CueAction) -> StepResult:
        right = action.word == ANSWERS[self._cues[self._turn]]
        self._turn += 1
        return StepResult(self._observe(), right / _TURNS, self._turn == _TURNS)

    def _observe(self) -> dict[str, Any]:
        return {"cue": self._cues[self._turn], "turns_left": _TURNS - self._turn}


class CueAdapter(Adapter):
    """Presents the env as single words to a language model, and as single numbers to PPO."""

    action_model = CueAction

    def instructions(self, schema: Mapping[str, Any] | None = None) -> str:
        return f"Answer each colour with the one word that goes with it: {', '.join(_WORDS)}."

    def render(self, observation: Any) -> str:
        return str(observation["cue"])

    def parse(self, text: str) -> Any:
        return {"word": text.strip().rstrip(".").lower()}

    @property
    def observation_space(self) -> Any:
        from gymnasium.spaces import Discrete

        return Discrete(len(_CUES))

    @property
    def action_space(self) -> Any:
        from gymnasium.spaces import Discrete

        return Discrete(len(_WORDS))

    def to_array(self, observation: Any) -> Any:
        return _CUES.index(observation["cue"])

    def from_array(self, action: Any) -> Any:
        return {"word": _WORDS[action]}
