"""`Tree`, which says where the episodes of a group fork."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any

from pydantic import field_validator

from .base import NumberRange, Options, whole

_FORMS = (
    "at is a list of how many steps come before each fork, such as [2, 5], or 'random', 'entropy' "
    "or a function of the episode so far"
)
_as_step = NumberRange(int, 0, 2**63 - 1, "N", "whole numbers of steps, 0 or more")


class Tree(Options, frozen=True):
    """Makes each group one tree, whose `group_size` episodes share the steps before each fork.

    Args:
        at: Where to fork. A list gives the number of steps before each fork. `"random"` forks once
            at a random step, and `"entropy"` once at a turn that the model was unsure of. A
            function gets the episode before each turn, and returns whether to fork there.
        width: How many ways each fork goes.

    Raises:
        UsageError: An argument is bad.
    """

    at: Any = "random"
    width: Annotated[int, whole(2)] = 2

    def __init__(
        self, at: Iterable[int] | str | Callable[[Any], Any] = "random", width: int = 2
    ) -> None:
        super().__init__(at=at, width=width)

    @field_validator("at")
    @classmethod
    def _check_at(cls, at: Any) -> Any:
        if callable(at) or (isinstance(at, str) and at in ("random", "entropy")):
            return at
        if isinstance(at, str | bytes | dict) or not hasattr(at, "__len__") or not len(at):
            raise ValueError(_FORMS)
        if len(at) > 1_000_000:
            raise ValueError("at lists over 1,000,000 steps; give a function of the episode")
        steps = sorted(map(_as_step, at))
        if len(set(steps)) < len(steps):
            raise ValueError("at lists a step twice; to fork more ways there, raise width")
        return tuple(steps)
