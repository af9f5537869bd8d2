"""Where the work is done: in this process, or on the cluster that was given as `ray=`."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    closing,
    nullcontext,
)
from dataclasses import dataclass
from typing import Any

from rollout_transports.errors import RolloutError, UsageError

from ..pool.env_settings import EnvSettings
from ..pool.pool import Pool
from .episode import Episode, Job
from .policy import EnvInfo, opened
from .runner import Player, PoolRunner, Runner


class Backend:
    """Plays episodes in this process. Ray's backend overrides it, and runs one in each actor."""

    measure: Callable[[Any, Any], Awaitable[None]] | None = None
    """Runs one level of a load test elsewhere. `None` means that this process runs it."""

    def require_reachable(self, env: EnvSettings, *, own_copies: bool = True) -> None:
        """Raise `UsageError` if the workers cannot reach the env.

        `own_copies` says whether each worker may serve a builtin env for itself.
        """

    @asynccontextmanager
    async def runners(
        self, pool: Pool, players: Sequence[Player], *, plain: bool = False
    ) -> AsyncIterator[list[Runner]]:
        """Open a runner for each player. They share the open pool's size and its stats.

        `plain` says that the episodes are only to be stored, so they may hold JSON in place of
        objects.
        """
        env, runners = EnvInfo(pool.adapter, pool.schema, pool), list[Runner]()
        async with AsyncExitStack() as stack:
            for each in players:
                try:
                    policy = await stack.enter_async_context(
                        opened(each.policy, env, each.first_task)
                    )
                except RolloutError as error:  # the other players can still play
                    runners.append(FailedRunner(error))
                else:
                    runners.append(
                        stack.enter_context(closing(PoolRunner(pool, policy, each.rules)))
                    )
            yield runners


@dataclass(frozen=True)
class FailedRunner:
    """The runner of a policy that could not be opened. It raises that error for every job."""

    error: RolloutError

    async def play(self, job: Job) -> Episode:
        raise self.error


class Cluster(ABC):
    """The type of the `ray=` argument. `RayCluster` is its only implementation."""

    @abstractmethod
    def open_backend(self) -> AbstractAsyncContextManager[Backend]:
        """Return a context that gives the backend on which episodes are played."""


def backend_for(ray: Cluster | None) -> AbstractAsyncContextManager[Backend]:
    """Return the backend for a `ray=` argument, or raise `UsageError` if that is no cluster."""
    if ray is None:
        return nullcontext(Backend())
    if not isinstance(ray, Cluster):
        raise UsageError(
            f"ray is a {type(ray).__name__}; give rollout.RayCluster() for a local instance, "
            "or rollout.RayCluster(ADDRESS)"
        )
    return ray.open_backend()
