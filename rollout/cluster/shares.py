"""Divides a pool's sessions, its servers' limits and a model's concurrency among actors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..agents.players import Players, policies_in
from ..agents.policy import ModelPolicy
from ..pool.targets import Target


@dataclass(frozen=True)
class Share:
    """One actor's part of a pool: its number of sessions, and its targets with their limits."""

    size: int
    targets: list[Target]


def part_size(total: int, part: int, parts: int) -> int:
    """Return the size of part number `part`, when `total` is divided as evenly as can be."""
    return len(range(part, total, parts))


def divide_pool(size: int, targets: Sequence[Target], max_parts: int) -> list[Share]:
    """Divide a pool of `size` sessions into at most `max_parts` shares, none of them empty."""
    if all(each.max_sessions for each in targets):
        size = min(size, sum(each.max_sessions or 0 for each in targets))
    parts = min(size, max_parts)
    shares = [Share(part_size(size, part, parts), []) for part in range(parts)]
    assigned = 0  # each limit's remainder starts where the last ended, to keep the totals even
    for target in targets:
        for part, share in enumerate(shares):
            if not target.max_sessions:
                share.targets.append(target)
            elif own := part_size(target.max_sessions, (part - assigned) % parts, parts):
                share.targets.append(target.limited_to(own))
        assigned += target.max_sessions or 0
    return shares


def _models_in(policies: Iterable[Any]) -> list[ModelPolicy]:
    return [it for each in policies for it in policies_in(each) if isinstance(it, ModelPolicy)]


def has_rate_limits(policy: Any) -> bool:
    """Return whether the policy must stay in the driver, where all its requests are counted."""
    return any(each.limits.rates.is_limited for each in _models_in([policy]))


def usable_actors(actors: int, policies: Iterable[Any]) -> int:
    """Return how many actors can be used, given that each needs one request of a model's limit."""
    limits = (each.options.concurrency for each in _models_in(policies))
    return min([actors, *filter(None, limits)])


def share_policy(policy: Any, part: int, actors: int) -> Any:
    """Return the policy to send to one actor. A model policy gets its part of the limits."""
    if isinstance(policy, Players):
        parts = usable_actors(actors, [policy])
        return policy.map(lambda each: share_policy(each, part, parts))
    if not isinstance(policy, ModelPolicy):
        return policy
    parts = usable_actors(actors, [policy])
    limit = policy.options.concurrency
    return policy.copy_for_worker(limit and part_size(limit, part, parts), parts)
