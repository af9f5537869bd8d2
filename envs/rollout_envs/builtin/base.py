"""The base class of the builtin envs."""

import random
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Set
from typing import Any, ClassVar

from pydantic import BaseModel

from rollout_transports.messages import StepResult


class BuiltinEnv(ABC):
    """An env that runs on its server's event loop, with one instance for each session."""

    action_model: ClassVar[type[BaseModel]]
    adapter: ClassVar[str] = "generic"
    """The adapter that is used when none is given."""
    policies: ClassVar[Mapping[str, Callable[[Any], Awaitable[Any]]]]
    """Ready-made policies by name. The first is the default."""
    reads: ClassVar[Set[str]] = frozenset()
    """The fields of the observation that the policies need."""

    @abstractmethod
    def reset(self, arguments: dict[str, Any]) -> StepResult: ...

    @abstractmethod
    async def step(self, action: Any) -> StepResult: ...


def generator_for(episode: Any) -> random.Random:
    """Return a random generator that is the same whenever a task and sample reach this step."""
    return random.Random(f"{episode.task} {episode.sample} {len(episode.steps)}")
