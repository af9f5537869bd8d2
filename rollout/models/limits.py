"""The limits that all the users of one model policy or judge share."""

import math
import uuid
from typing import Any
from weakref import WeakValueDictionary

import anyio

from ..options import ServerOptions
from .budget import RunBudget
from .rates import Rates
from .replica import ReplicaState
from .slots import Slots

_DIVIDED = ("concurrency", "requests_per_minute", "tokens_per_minute")
_here: WeakValueDictionary[str, "SharedLimits"] = WeakValueDictionary()
# Kept for the worker's life, since a minute's requests still count after their cell has closed.
_received: dict[str, Any] = {}


class SharedLimits:
    """What the cells, copies and event loops that use one model have in common.

    `slots` bounds the requests in flight, and is the `limiter` if one is given. `budget` is `None`
    if each job is to have one of its own. All the copies that are unpickled in a process are one.
    """

    def __init__(self, options: ServerOptions, limiter: anyio.Semaphore | None = None) -> None:
        # Other options, such as a tokenizer, need not go to a worker twice.
        self._stated: dict[str, Any] = {name: getattr(options, name) for name in _DIVIDED}
        self._key = uuid.uuid4().hex
        self._slots_key = f"{id(limiter) if limiter else self._key} slots"
        self.slots = limiter or (Slots(options.concurrency) if options.concurrency else None)
        self.rates = Rates(options.requests_per_minute, options.tokens_per_minute)
        self.budget: RunBudget | None = None
        self._replicas: dict[str, ReplicaState] = {}

    def state_of(self, url: str) -> ReplicaState:
        """Return the load and health of the replica at this address."""
        return self._replicas.setdefault(url, ReplicaState())

    @property
    def most_workers(self) -> float:
        """The most workers that the limits can be divided among, so that each gets a part."""
        return min(filter(None, self._stated.values()), default=math.inf)

    def for_worker(self, part: int, parts: int, budget: RunBudget) -> Any:
        """Return what unpickles as one worker's part of the limits, with `budget` for its own."""
        own = {name: n and len(range(part, n, parts)) for name, n in self._stated.items()}
        suffix = f" {part}/{parts}"
        return _Sent((self._key + suffix, self._slots_key + suffix, own, budget))

    def __reduce__(self) -> tuple[Any, ...]:
        _here[self._key] = self
        return _receive, (self._key, self._slots_key, self._stated, self.budget)


class _Sent(tuple[Any, ...]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, tuple(self)


def _receive(key: str, slots_key: str, stated: dict[str, Any], budget: RunBudget | None) -> Any:
    if known := _here.get(key):
        return known
    limits = SharedLimits(ServerOptions(**stated))
    limits.slots, limits.budget = _received.setdefault(slots_key, limits.slots), budget
    return _received.setdefault(key, limits)
