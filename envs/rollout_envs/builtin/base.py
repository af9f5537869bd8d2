"""What the builtin server needs from an env."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Set
from typing import Any, ClassVar

from pydantic import BaseModel

from rollout_transports.messages import StepResult


class EmbeddedEnv(ABC):
    action_model: ClassVar[type[BaseModel]]
    adapter: ClassVar[str] = "generic"
    """The adapter that is used when none is given."""
    policies: ClassVar[Mapping[str, Callable[[Any], Awaitable[Any]]]]
    """Ready-made policies by name. The first is the default."""
    reads: ClassVar[Set[str]] = frozenset()
    """The fields of the observation that those need."""

    @abstractmethod
    def reset(self, arguments: dict[str, Any]) -> StepResult: ...

    @abstractmethod
    async def step(self, action: Any) -> StepResult: ...
