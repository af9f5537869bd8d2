"""Hashes the fields of an env's replies, and classifies each by its values, never by its name."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal, TypeAlias

from pydantic_core import from_json, to_json

from rollout_transports.json_values import lenient_fallback
from rollout_transports.messages import StepResult

from ..pool.journal import Digests, without
from .episode import Step

Form: TypeAlias = Literal["stamp", "id", "whole", "fraction", "other"]

MAX_ENTRIES = 5000
_WIDEST_OBJECT = 64  # keys; a dict with more is treated as one value
_EPISODES_SAMPLED = 200


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value with its dotted path. The objects in a list share one path."""
    if isinstance(value, dict) and value and (not path or len(value) <= _WIDEST_OBJECT):
        for key, item in value.items():
            yield from leaves(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for item in value:
            yield from leaves(item, path)
    else:
        yield path, value


def form_of(value: Any) -> Form:
    """Classify a value. A "stamp" is a UUID or a time, and an "id" any other word with a digit."""
    if type(value) in (int, float):
        is_time = any(1.6e9 * unit < value < 2.5e9 * unit for unit in (1, 1e3, 1e6, 1e9))
        return "stamp" if is_time else "whole" if type(value) is int else "fraction"
    if not isinstance(value, str) or len(value) > 100:
        return "other"
    with suppress(ValueError):
        if datetime.fromisoformat(value) and ":" in value:
            return "stamp"
    with suppress(ValueError):
        if uuid.UUID(value).version == 4 and "-" in value:
            return "stamp"
    word = value.replace("-", "").replace("_", "")
    return "id" if word.isalnum() and not word.isalpha() else "other"


class ReplyFields:
    """Hashes one env's replies, and learns from the first episodes what each field holds."""

    def __init__(self, volatile: Collection[str]) -> None:
        self._volatile = volatile
        self._cache: dict[int, Digests] = {}
        self._forms: defaultdict[str, Counter[Form]] = defaultdict(Counter)
        self._values: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._episodes = 0

    def digests(self, reply: StepResult | Step) -> Digests:
        """Return a hash of each field, the same for a live reply and for its stored copy."""
        # An env with tools may have no observation, and put its question in the metadata.
        empty = isinstance(reply.observation, dict) and not reply.observation
        shown = reply.metadata if empty else reply.observation
        text = to_json(
            shown, bytes_mode="base64", inf_nan_mode="strings", fallback=lenient_fallback
        )
        end = {"reward": digest(reply.reward), "done": reply.done + reply.truncated}
        if (key := hash((text, *end.values()))) not in self._cache:
            if len(self._cache) >= MAX_ENTRIES:
                self._cache.clear()
            found = self._hash_fields(from_json(text))
            self._cache[key] = found | {k: hash((found.get(k), v)) for k, v in end.items()}
        return self._cache[key]

    def count(self, replies: list[Digests]) -> None:
        """Record the first value that each field has in one episode's replies."""
        self._episodes += 1
        if self._episodes <= _EPISODES_SAMPLED:
            firsts = {path: each for reply in reversed(replies) for path, each in reply.items()}
            for path in firsts.keys() & self._forms.keys():
                self._values[path][firsts[path]] += 1

    def form(self, path: str) -> Form:
        """Return the form that most of the field's values have."""
        forms = self._forms.get(path)
        return forms.most_common(1)[0][0] if forms else "other"

    def is_unique(self, path: str) -> bool:
        """Return whether the field's values seldom repeat. Short random ids do now and then."""
        return len(values := self._values[path]) >= 0.9 * values.total()

    def commonest_share(self, path: str) -> float:
        """Return the share of episodes that had the field's most common value."""
        values = self._values[path]
        return max(values.values(), default=1) / (values.total() or 1)

    def _hash_fields(self, shown: Any) -> Digests:
        named = shown if isinstance(shown, dict) and shown else {"observation": shown}
        found: Digests = {}
        for path, value in leaves(without(named, self._volatile)):
            found[path] = hash((found[path], digest(value))) if path in found else digest(value)
            learning = self._episodes < _EPISODES_SAMPLED and len(self._forms) < MAX_ENTRIES
            if learning and value not in (None, "", []) and path not in ("reward", "done"):
                self._forms[path][form_of(value)] += 1
        return found


def digest(value: Any) -> int:
    return hash(repr(value))
