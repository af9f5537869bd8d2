"""The limits that all the users of one model policy or judge share."""

import uuid
from typing import Any
from weakref import WeakValueDictionary

import anyio

from ..options import ServerOptions
from .budget import RunBudget
from .rates import Rates
from .replica import ReplicaState
from .slots import Slots

_STATED = {"concurrency", "requests_per_minute", "tokens_per_minute"}
_pickled_here: WeakValueDictionary[str, "SharedLimits"] = WeakValueDictionary()
# Kept for the worker's life, since the cells that share a budget may play one after another.
_received: dict[object, Any] = {}


class SharedLimits:
    """What the cells, copies and event loops that use one model have in common.

    `slots` bounds the requests in flight, and is the `limiter` if one is given. `budget` is `None`
    if each job is to have one of its own. All the copies that are unpickled in a process are one.
    """

    def __init__(self, options: ServerOptions, limiter: anyio.Semaphore | None = None) -> None:
        # Other options, such as a tokenizer, need not go to a worker twice.
        self._stated: dict[str, Any] = {name: getattr(options, name) for name in _STATED}
        self._key = uuid.uuid4().hex
        self._slots_owner = id(limiter) if limiter else self._key
        self.slots = limiter or (Slots(options.concurrency) if options.concurrency else None)
        self.rates = Rates(options.requests_per_minute, options.tokens_per_minute)
        self.budget: RunBudget | None = None
        self._replicas: dict[str, ReplicaState] = {}

    def state_of(self, url: str) -> ReplicaState:
        """Return the load and health of the replica at this address."""
        return self._replicas.setdefault(url, ReplicaState())

    def for_worker(self, concurrency: int | None, budget: RunBudget) -> Any:
        """Return what unpickles as these limits, with one worker's `concurrency` and `budget`."""
        stated = self._stated | {"concurrency": concurrency}
        is_for_one_job = budget.limit and self.budget is None
        key = uuid.uuid4().hex if is_for_one_job else f"{self._key} {concurrency} {budget.limit}"
        return _Sent((key, self._slots_owner, stated, budget))

    def __reduce__(self) -> tuple[Any, ...]:
        _pickled_here[self._key] = self
        return _receive, (self._key, self._slots_owner, self._stated, self.budget)


class _Sent(tuple[Any, ...]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, tuple(self)


def _receive(
    key: str, slots_owner: object, stated: dict[str, Any], budget: RunBudget | None
) -> Any:
    if known := _pickled_here.get(key):
        return known
    limits = SharedLimits(ServerOptions(**stated))
    limits.slots = _received.setdefault((slots_owner, stated["concurrency"]), limits.slots)
    limits.budget = budget
    return _received.setdefault(key, limits)
