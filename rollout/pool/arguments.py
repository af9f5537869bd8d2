"""Checks of what users pass in, which raise `UsageError`."""

from typing import Any

from pydantic import BaseModel, ValidationError

from rollout_transports.errors import UsageError, describe


class Options(BaseModel, frozen=True, extra="forbid", defer_build=True):
    """A frozen set of keyword arguments."""

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise UsageError(f"bad {type(self).__name__}: {describe(error)}") from None


def require_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (hasattr(count, "__index__") and count >= 1):
            raise UsageError(f"{name} is {count!r}; use a whole number, 1 or more")
