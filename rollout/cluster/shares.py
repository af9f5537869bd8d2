"""Cuts sessions, ceilings and a model's limit into shares that add up to the whole."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rollout_transports.endpoint import Endpoint

from ..agents.policy import for_another_process, options_of


@dataclass(frozen=True)
class Share:
    size: int
    endpoints: list[Endpoint]


def portion(total: int, part: int, parts: int) -> int:
    return len(range(part, total, parts))


def deal(size: int, endpoints: Sequence[Endpoint], most: int) -> list[Share]:
    """At most `most` shares, none of them empty."""
    if all(each.max_sessions for each in endpoints):
        size = min(size, sum(each.max_sessions or 0 for each in endpoints))
    parts = min(size, most)
    shares = [Share(portion(size, part, parts), []) for part in range(parts)]
    dealt = 0  # each ceiling is dealt on from where the last ended, so that the totals are even
    for endpoint in endpoints:
        for part, share in enumerate(shares):
            own = copy.copy(endpoint)
            if endpoint.max_sessions:
                own.max_sessions = portion(endpoint.max_sessions, (part - dealt) % parts, parts)
            if own.max_sessions != 0:
                share.endpoints.append(own)
        dealt += endpoint.max_sessions or 0
    return shares


def most_parts(actors: int, policies: Iterable[Any]) -> int:
    """Each part needs one request of a model's limit, at the least."""
    models = filter(None, map(options_of, policies))
    return min([actors, *(options.concurrency for options in models)])


def share_policy(policy: Any, part: int, actors: int) -> Any:
    """A model policy travels closed, with its part of the limit. Others go as they are."""
    if (options := options_of(policy)) is None:
        return policy
    parts = most_parts(actors, [policy])
    return for_another_process(policy, portion(options.concurrency, part, parts))
