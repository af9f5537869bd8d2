"""Cuts sessions, ceilings and a model's limit into shares that add up to the whole."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..agents.policy import ModelPolicy
from ..pool.targets import Target


@dataclass(frozen=True)
class Share:
    size: int
    targets: list[Target]


def portion(total: int, part: int, parts: int) -> int:
    return len(range(part, total, parts))


def deal(size: int, targets: Sequence[Target], most: int) -> list[Share]:
    """At most `most` shares, none of them empty."""
    if all(each.max_sessions for each in targets):
        size = min(size, sum(each.max_sessions or 0 for each in targets))
    parts = min(size, most)
    shares = [Share(portion(size, part, parts), []) for part in range(parts)]
    dealt = 0  # each ceiling is dealt on from where the last ended, so that the totals are even
    for target in targets:
        for part, share in enumerate(shares):
            if not target.max_sessions:
                share.targets.append(target)
            elif own := portion(target.max_sessions, (part - dealt) % parts, parts):
                share.targets.append(target.limited_to(own))
        dealt += target.max_sessions or 0
    return shares


def most_parts(actors: int, policies: Iterable[Any]) -> int:
    """Each part needs one request of a model's limit, at the least."""
    limits = (each.options.concurrency for each in policies if isinstance(each, ModelPolicy))
    return min([actors, *filter(None, limits)])


def share_policy(policy: Any, part: int, actors: int) -> Any:
    """A model policy travels closed, with its part of the limit. Others go as they are."""
    if not isinstance(policy, ModelPolicy):
        return policy
    parts = most_parts(actors, [policy])
    limit = policy.options.concurrency
    return policy.copy_for_worker(limit and portion(limit, part, parts), parts)
