"""The undocumented functions of other libraries that a step uses, each for a measured gain."""

from _json import encode_basestring_ascii, make_encoder
from collections.abc import Callable, Sequence
from typing import Any

# Masks a frame without building a `Frame`, whose generators would be the largest cost of a step.
from websockets.frames import apply_mask  # type: ignore[attr-defined]

__all__ = ["apply_mask", "json_encoder"]


def json_encoder(default: Callable[[Any], Any]) -> Callable[[Any, int], Sequence[str]]:
    """Return the C encoder that `json.dumps` builds for each call, at twice the cost of a use."""
    return make_encoder(None, default, encode_basestring_ascii, None, ":", ",", False, False, False)
