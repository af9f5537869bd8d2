"""How the replies of a replayed episode differ from the stored ones."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rollout_transports.messages import StepResult

from ..pool.journal import differences, digests
from .format import Row

SCORE = "(score)"
FAILURE = "(failure)"


@dataclass(frozen=True)
class Change:
    field: str
    step: int
    """0 is the reset."""
    was: str
    now: str

    @property
    def is_seen(self) -> bool:
        """Whether the policy could have seen it, and so might have acted otherwise."""
        return self.field.partition(".")[0] not in ("reward", "metadata", SCORE)


def changes(old: Row, new: Row, volatile: Collection[str]) -> list[Change]:
    """Each field once, at its first step. They end at the first observation that differs."""
    found: dict[str, Change] = {}
    for change in _changes(old, new, volatile):
        found.setdefault(change.field, change)
    return list(found.values())


def _changes(old: Row, new: Row, volatile: Collection[str]) -> Iterator[Change]:
    replies = [new.first, *new.steps] if new.first else []
    for step, was in enumerate([old.first, *old.steps]):
        if step == len(replies):
            yield Change(FAILURE, step, "a reply", new.error or new.outcome)
            return
        one, other = _reply(was), _reply(replies[step])
        here = [
            Change(path, step, _value(one, path), _value(other, path))
            for path in differences(digests(one, volatile), digests(other, volatile))
        ]
        yield from here
        if any(each.is_seen for each in here):
            return


def _reply(stored: Any) -> StepResult:
    seen, reward, metadata = (stored.get(key) for key in ("observation", "reward", "metadata"))
    return StepResult(
        seen if isinstance(seen, dict) else {"observation": seen},
        float(reward) if type(reward) is int and abs(reward) < 2**53 else reward,
        stored.get("done", False),
        metadata or {},
    )


def _value(reply: StepResult, path: str) -> str:
    envelope = {"reward": reply.reward, "done": reply.done, "metadata": reply.metadata}
    values = []
    for value in (envelope, reply.observation):
        with suppress(LookupError, TypeError):
            for key in re.split(r"(?<!\\)\.", path):
                value = value[key.replace("\\.", ".")]
            values.append(json.dumps(value, ensure_ascii=False))
    return " and ".join(dict.fromkeys(values)) or "absent"
