"""The private names of other libraries that a session uses, each for a measured gain."""

from _json import encode_basestring_ascii, make_encoder
from collections.abc import Callable, Sequence
from typing import Any

# Masks a frame without building a `Frame`, whose generators would be the largest cost of a step.
from websockets.frames import apply_mask  # type: ignore[attr-defined]

__all__ = ["apply_mask", "json_encoder"]


def json_encoder(default: Callable[[Any], Any]) -> Callable[[Any, int], Sequence[str]]:
    """The C core of `json.dumps`, which builds one for each call, at twice the cost of using it."""
    return make_encoder(None, default, encode_basestring_ascii, None, ":", ",", False, False, False)
