"""How the replies of a replayed episode differ from the stored ones."""

from collections.abc import Iterator
from dataclasses import dataclass

from rollout_envs.adapters.adapter import without_metadata

from ..episodes.stored_replies import changed_fields, session_fields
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
    volatile = [*cell.volatile, *session_fields(cell.wire)]
    for step, was in enumerate([old.first or {}, *old.steps]):
        if step == len(replies):
            yield Change(FAILURE, step, "a reply", new.error or new.outcome, policy_could_see=True)
            return
        seen = was.get("observation")
        hidden = not shows_metadata and "metadata" not in without_metadata(
            (seen if isinstance(seen, dict) else {"observation": seen}) | {"metadata": 1}
        )
        unseen = ("reward", "metadata") if hidden else ("reward",)
        here = [
            Change(path, step, before, now, path.partition(".")[0] not in unseen)
            for path, before, now in changed_fields(was, replies[step], volatile)
        ]
        yield from here
        if any(each.policy_could_see for each in here):
            return
    if len(new.steps) > len(old.steps):
        yield Change(
            FAILURE, len(new.steps), old.error or old.outcome, "a reply", policy_could_see=True
        )
