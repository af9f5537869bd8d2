"""How the replies of a replayed episode differ from the stored ones."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rollout_envs.adapters.adapter import without_metadata
from rollout_transports.messages import StepResult

from ..pool.journal import differences, digests
from ..store.format import Cell, Row
from ..store.migration import used_old_agent

FAILURE = "(failure)"


@dataclass(frozen=True)
class Change:
    """One field whose value differs from the stored one, with both values as text."""

    field: str
    step: int
    """The step's number, or 0 for the reset."""
    was: str
    now: str
    policy_could_see: bool = False
    """Whether the policy could see the field, and so might have acted differently."""


def changes(old: Row, new: Row, cell: Cell) -> list[Change]:
    """Return each field's first change, up to the first change that the policy could see."""
    found: dict[str, Change] = {}
    for change in _changes(old, new, cell):
        found.setdefault(change.field, change)
    return list(found.values())


def _changes(old: Row, new: Row, cell: Cell) -> Iterator[Change]:
    replies = [new.first, *new.steps] if new.first else []
    options = cell.settings | cell.settings.get("args", {})
    shows_metadata = any(map(options.get, ("show_metadata", "template"))) or used_old_agent(cell)
    volatile = [*cell.volatile, *_session_fields(cell)]
    for step, was in enumerate([old.first, *old.steps]):
        if step == len(replies):
            yield Change(FAILURE, step, "a reply", new.error or new.outcome, policy_could_see=True)
            return
        one, other = _reply(was), _reply(replies[step])
        hidden = not shows_metadata and "metadata" not in without_metadata(
            one.observation | {"metadata": 1}
        )
        unseen = ("reward", "metadata") if hidden else ("reward",)
        here = [
            Change(path, step, _value(one, path), _value(other, path), top not in unseen)
            for path in differences(digests(one, volatile), digests(other, volatile))
            for top in path.split(".")[:1]
        ]
        yield from here
        if any(each.policy_could_see for each in here):
            return
    if len(new.steps) > len(old.steps):
        yield Change(
            FAILURE, len(new.steps), old.error or old.outcome, "a reply", policy_could_see=True
        )


def _session_fields(cell: Cell) -> list[str]:
    """Return the fields in which a reply may give its session's id, which is new each time."""
    name = cell.wire.get("session", "global").rpartition(".")[2]
    names = [name, name.lower().removeprefix("x-").replace("-", "_")]  # a header as a field name
    has_ids = name not in ("global", "stateless", "cookie")
    return [place + each for each in names for place in ("", "metadata.") if has_ids]


def _reply(stored: Any) -> StepResult:
    seen, reward, metadata = (stored.get(key) for key in ("observation", "reward", "metadata"))
    return StepResult(
        seen if isinstance(seen, dict) else {"observation": seen},
        float(reward) if type(reward) is int and abs(reward) < 2**53 else reward,
        stored.get("done", False),
        metadata or {},
        stored.get("truncated", False),
    )


def _value(reply: StepResult, path: str) -> str:
    envelope = {name: getattr(reply, name) for name in ("reward", "done", "truncated", "metadata")}
    values = []
    for value in (envelope, reply.observation):
        with suppress(LookupError, TypeError):
            for key in re.split(r"(?<!\\)\.", path):
                value = value[key.replace("\\.", ".")]
            values.append(json.dumps(value, ensure_ascii=False))
    return " and ".join(dict.fromkeys(values)) or "absent"
