"""The public face: where Ray is, and how many actors to use."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, Self

from rollout_transports.concurrency import uninterrupted
from rollout_transports.errors import UsageError

from ..episodes.episode import Policy
from ..episodes.player import Player
from ..loadtest.generator import Measure
from ..loadtest.plan import LoadPlan
from ..pool.pool import Pool
from ..pool.settings import require_counts
from ..runs.engine import Engine
from ..runs.plan import RunPlan
from . import loads
from .actors import Actors
from .collecting import spread_player
from .connection import connected, host_and_port
from .runs import RayEngine
from .shares import require_reachable


class RayCluster:
    """Pass it as `ray=`. Without an `address` it is a local instance, on loopback.

    `actors` defaults to one for each of the cluster's CPUs. Ray and the actors last for one call,
    or for as many as are made inside `async with`.
    """

    def __init__(self, address: str | None = None, *, actors: int | None = None) -> None:
        require_counts(actors=actors)
        if not isinstance(address, str | None):
            raise UsageError("a Ray address is a string, such as '10.0.0.5:6379'")
        if address not in (None, "auto"):
            host_and_port(address)
        self._address = address
        self._count = actors
        self._users = 0
        self._lock = asyncio.Lock()
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with self._lock:
            if not self._users:
                async with AsyncExitStack() as stack:
                    ray = await stack.enter_async_context(connected(self._address))
                    self._actors = Actors(ray, self._count)
                    stack.callback(self._actors.close)
                    self._stack = stack.pop_all()
            self._users += 1
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await uninterrupted(self._leave())

    async def _leave(self) -> None:
        async with self._lock:
            self._users -= 1
            if not self._users:
                await self._stack.aclose()

    def __repr__(self) -> str:
        return f"RayCluster({self._address!r}, actors={self._count})"

    # What each kind of work is handed in place of its local part.

    @asynccontextmanager
    async def _engine(self, plan: RunPlan) -> AsyncIterator[Engine]:
        async with self:
            yield RayEngine(self._actors, plan)

    @asynccontextmanager
    async def _generators(self, plan: LoadPlan) -> AsyncIterator[Measure]:
        async with self:
            require_reachable(plan.targets, self._actors)
            yield partial(loads.measure, self._actors)

    @asynccontextmanager
    async def _player(self, pool: Pool, policy: Policy, **options: Any) -> AsyncIterator[Player]:
        async with self, spread_player(self._actors, pool, policy, options) as player:
            yield player
