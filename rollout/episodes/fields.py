"""The fields of an env's replies, and what kind of value each holds. Names are never read."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal, TypeAlias

from pydantic_core import from_json, to_json

from rollout_transports.json_values import lenient_fallback, to_json_value
from rollout_transports.messages import StepResult

from ..pool.journal import Digests, without
from .episode import Step

Form: TypeAlias = Literal["stamp", "id", "whole", "fraction", "other"]

MOST_KEPT = 5000
_WIDEST_OBJECT = 64  # a wider one is a table, whose keys are data
_SAMPLED = 200


def plain(value: Any) -> Any:
    return to_json_value(value, attributes=True)


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each value with its path, which goes through a list of objects as a volatile path does."""
    if isinstance(value, dict) and value and (not path or len(value) <= _WIDEST_OBJECT):
        for key, item in value.items():
            yield from leaves(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for item in value:
            yield from leaves(item, path)
    else:
        yield path, value


def form_of(value: Any) -> Form:
    """A stamp is a UUID or a moment in time. An id is any other single word that has a digit."""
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


class Fields:
    """Digests one env's replies, and learns from the first of them what each field is like."""

    def __init__(self, volatile: Collection[str]) -> None:
        self._volatile = volatile
        self._known: dict[int, Digests] = {}
        self._forms: defaultdict[str, Counter[Form]] = defaultdict(Counter)
        self._values: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._episodes = 0

    def digests(self, reply: StepResult | Step) -> Digests:
        """They are the same for a live reply and for its stored row."""
        # An env with tools may have no observation, and put its question in the metadata.
        empty = isinstance(reply.observation, dict) and not reply.observation
        shown = reply.metadata if empty else reply.observation
        text = to_json(
            shown, bytes_mode="base64", inf_nan_mode="strings", fallback=lenient_fallback
        )
        end = {"reward": digest(reply.reward), "done": reply.done + reply.truncated}
        if (key := hash((text, *end.values()))) not in self._known:
            if len(self._known) >= MOST_KEPT:
                self._known.clear()
            found = self._digest(from_json(text))
            self._known[key] = found | {k: hash((found.get(k), v)) for k, v in end.items()}
        return self._known[key]

    def count(self, replies: list[Digests]) -> None:
        """Note the first value that each field has in one episode."""
        self._episodes += 1
        if self._episodes <= _SAMPLED:
            firsts = {path: each for reply in reversed(replies) for path, each in reply.items()}
            for path in firsts.keys() & self._forms.keys():
                self._values[path][firsts[path]] += 1

    def form(self, path: str) -> Form:
        """The form of most of its values."""
        forms = self._forms.get(path)
        return forms.most_common(1)[0][0] if forms else "other"

    def is_unique(self, path: str) -> bool:
        """Whether its values seldom come twice. Short random ids do collide now and then."""
        return len(values := self._values[path]) >= 0.9 * values.total()

    def chance(self, path: str) -> float:
        """The share of its most common value."""
        values = self._values[path]
        return max(values.values(), default=1) / (values.total() or 1)

    def _digest(self, shown: Any) -> Digests:
        named = shown if isinstance(shown, dict) and shown else {"observation": shown}
        found: Digests = {}
        for path, value in leaves(without(named, self._volatile)):
            found[path] = hash((found[path], digest(value))) if path in found else digest(value)
            learning = self._episodes < _SAMPLED and len(self._forms) < MOST_KEPT
            if learning and value not in (None, "", []) and path not in ("reward", "done"):
                self._forms[path][form_of(value)] += 1
        return found


def digest(value: Any) -> int:
    return hash(repr(value))
