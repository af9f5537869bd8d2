"""What collection needs of the `ray=` that it is handed."""

from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, runtime_checkable

from rollout_transports.errors import UsageError

from ..pool.pool import Pool
from .episode import Policy
from .player import Player


@runtime_checkable
class PlayerCluster(Protocol):
    def _player(
        self, pool: Pool, policy: Policy, **options: Any
    ) -> AbstractAsyncContextManager[Player]: ...


def require_cluster(ray: object) -> None:
    if not isinstance(ray, PlayerCluster | None):
        raise UsageError(
            f"ray is a {type(ray).__name__}; give rollout.RayCluster() for a local instance, "
            "or rollout.RayCluster(ADDRESS)"
        )
