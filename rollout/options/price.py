"""What a model's tokens cost."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import PlainValidator
from pydantic_core import PydanticCustomError

from .base import ABOVE_ZERO, FINITE, NumberRange, real

_KINDS = ("input", "cached", "output")
_RATE = NumberRange(float, 0, 1e12, "DOLLARS", "dollars for a million tokens, 0 or more")
_FORM = "give the dollars for a million input and output tokens, and cached ones if they differ"


def _checked_price(given: Any) -> dict[str, float]:
    """Return a price with all three kinds of token. Cached ones cost as input does by default."""
    if not isinstance(given, Mapping):
        raise ValueError(f'{_FORM}, such as {{"input": 1.25, "cached": 0.125, "output": 10}}')
    if unknown := [kind for kind in given if kind not in _KINDS]:
        raise ValueError(f"price has the unknown key {unknown[0]!r:.40}; {_FORM}")
    if missing := [kind for kind in ("input", "output") if kind not in given]:
        raise ValueError(f"price has no {missing[0]}; {_FORM}")
    price: dict[str, float] = {}
    for kind in _KINDS:
        try:
            price[kind] = _RATE(given.get(kind, given["input"]))
        except PydanticCustomError as error:
            raise ValueError(f"price of {kind} {error.message()}") from None
    return price


Dollars = Annotated[float, real(ABOVE_ZERO, FINITE, "DOLLARS", "dollars, more than 0")]
Price = Annotated[dict[str, float], PlainValidator(_checked_price)]
