"""Finding an action in what a model wrote."""

import json
from typing import Any

from rollout_transports.errors import InvalidAction

_MAX_FALSE_STARTS = 200  # keeps the search linear on text that is full of braces


def json_object(text: str) -> dict[str, Any]:
    """The last JSON object in the text, since models reason first and answer last."""
    decoder = json.JSONDecoder(strict=False)
    found: dict[str, Any] | None = None
    position = false_starts = 0
    while (start := text.find("{", position)) >= 0 and false_starts < _MAX_FALSE_STARTS:
        try:
            found, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            # Going on from the error keeps a part of a broken object from passing as the action.
            position = max(start + 1, getattr(error, "pos", 0))
            false_starts += 1
    if found is None:
        raise InvalidAction("the text holds no JSON object; reply with one")
    return found
