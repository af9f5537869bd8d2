"""`RayCluster`: the option that moves a job's sessions and policies to Ray actors."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Self

from rollout_transports.concurrency import uninterrupted
from rollout_transports.errors import UsageError

from ..episodes.backend import Backend, Cluster
from ..episodes.runner import Player, Runner
from ..options import require_counts
from ..pool.env_settings import EnvSettings
from ..pool.pool import Pool
from . import loads
from .actors import Actors
from .connection import connected, host_and_port
from .runners import spread_runners


class RayCluster(Cluster):
    """A Ray cluster to play episodes on. Pass it to a job as `ray=`.

    Ray and the actors last for one job, or for all the jobs inside `async with`.

    Args:
        address: The head's `HOST:PORT`, or `"auto"`. By default a local Ray is started, on
            loopback.
        actors: How many actors to use. By default one for each of the cluster's CPUs.

    Raises:
        UsageError: An argument is bad, or on entering, Ray is not installed.
        ConnectFailed: On entering, Ray could not be started or joined.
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

    @asynccontextmanager
    async def open_backend(self) -> AsyncIterator[Backend]:
        """Open the cluster for one job, and yield the backend that runs its work in the actors."""
        async with self:
            yield _RayBackend(self._actors)


class _RayBackend(Backend):
    def __init__(self, actors: Actors) -> None:
        self._actors = actors
        self.measure = partial(loads.measure, actors)

    def require_reachable(self, env: EnvSettings, *, own_copies: bool = True) -> None:
        if own_copies and env.own_copies:
            return
        started_here = next((target for target in env.targets if target.started_here), None)
        if started_here and not self._actors.on_one_machine:
            raise UsageError(
                "this server would listen on this machine's loopback, which the cluster's other "
                "machines cannot reach; start it yourself and give its URL",
                endpoint=started_here.label,
            )

    @asynccontextmanager
    async def runners(
        self, pool: Pool, players: Sequence[Player], *, plain: bool = False
    ) -> AsyncIterator[list[Runner]]:
        self.require_reachable(pool.context.settings)
        async with spread_runners(self._actors, pool, players, plain) as runners:
            yield runners
