"""Cuts sessions, ceilings and a model's limit into shares that add up to the whole."""

import copy
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

import anyio

from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import UsageError

from ..agents.policy import ModelPolicy
from ..pool.settings import Timeouts
from ..pool.targets import Target
from .actors import Actors

_IDLE = 2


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


def neighbourly(timeouts: Timeouts) -> Timeouts:
    """An idle socket may hold the very slot that another actor is waiting for."""
    return timeouts.model_copy(update={"idle": min(timeouts.idle, _IDLE)})


def embedded(targets: Sequence[Target]) -> list[Endpoint] | None:
    """The targets, if they are all builtin envs, which each actor serves for itself."""
    own = [t for t in targets if isinstance(t, Endpoint) and t.url.startswith("builtin:")]
    return own if len(own) == len(targets) else None


def require_reachable(targets: Sequence[Target], actors: Actors) -> None:
    started_here = [t for t in targets if not isinstance(t, Endpoint) or embedded([t])]
    if started_here and not actors.on_one_machine:
        raise UsageError(
            "this server would listen on this machine's loopback, which the cluster's other "
            "machines cannot reach; start it yourself and give its URL",
            endpoint=started_here[0].url,
        )


def limit_of(policy: Any) -> int | None:
    return policy._options.concurrency if isinstance(policy, ModelPolicy) else None


@dataclass(frozen=True)
class _ModelShare:
    closed: ModelPolicy
    limit: int


def share_policy(policy: Any, part: int, parts: int) -> Any:
    """An open model policy travels closed, with its part of the limit. Others go as they are."""
    if not (limit := limit_of(policy)):
        return policy
    closed = copy.copy(policy)
    closed._client = None
    del closed._limiter
    return _ModelShare(closed, portion(limit, part, parts))


async def open_policy(stack: AsyncExitStack, shared: Any) -> Any:
    if not isinstance(shared, _ModelShare):
        return shared
    model = copy.copy(shared.closed)
    model._limiter = anyio.Semaphore(shared.limit)
    return await stack.enter_async_context(model)
