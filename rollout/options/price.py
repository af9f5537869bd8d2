"""What a model's tokens cost."""

from typing import Annotated

from .base import ABOVE_ZERO, FINITE, real

Dollars = Annotated[float, real(ABOVE_ZERO, FINITE, "DOLLARS", "dollars, more than 0")]
Price = dict[str, float]
