"""What the three hooks share: where the env is, how episodes are played, and a lazy connection."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from rollout_transports.errors import UsageError
from rollout_transports.loop_thread import LoopThread

from ...episodes.budget import FailureBudget
from ...episodes.episode import Policy
from ...episodes.player import Player
from ...episodes.stream import MAX_FAILURE_RATE
from ...pool.pool import Pool
from ...pool.settings import require_counts
from ...pool.stats import PoolStats
from ...pool.sync import SyncPool
from ...pool.targets import Targets
from .prompts import dataset_of
from .referee import Referee

_connecting = threading.Lock()


@dataclass(frozen=True, slots=True)
class Connection:
    thread: LoopThread
    pool: Pool
    referee: Referee


class EnvSettings:
    """It pickles, and connects when it is first used. Leave its `with` block or call `close`.

    `unfinished_reward` is added to an episode that the model did not bring to its end: it gave no
    valid action, stopped, or ran out of steps or tokens. `penalty` and `max_failure_rate` are as
    for `collect`. Other options go to the `Pool`.
    """

    def __init__(
        self,
        endpoints: Targets,
        *,
        size: int = 256,
        max_steps: int | None = None,
        unfinished_reward: float = 0.0,
        penalty: float | None = None,
        max_failure_rate: float = MAX_FAILURE_RATE,
        **pool_options: Any,
    ) -> None:
        require_counts(max_steps=max_steps)
        self._endpoints = endpoints
        self._pool_options = {"size": size, **pool_options}
        self._max_steps = max_steps
        self._unfinished_reward = unfinished_reward
        self._penalty = penalty
        self._max_failure_rate = max_failure_rate
        self._connection: Connection | None = None
        self._referee(self._pool())  # bad settings fail now, not once a model has loaded

    @staticmethod
    def dataset(tasks: Iterable[Mapping[str, Any]], *, prompt: str = "") -> Any:
        """A `train_dataset` with one row per task. `prompt` comes before the env's own text."""
        if isinstance(tasks, Mapping):
            raise UsageError("tasks is an iterable of reset arguments, such as [{'seed': 1}]")
        return dataset_of(tasks, prompt)

    def stats(self) -> PoolStats:
        return self._connection.pool.stats() if self._connection else PoolStats()

    def close(self) -> None:
        """Free every session. Using it again connects again."""
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_connection": None}

    def _pool(self) -> Pool:
        return Pool(self._endpoints, **self._pool_options)

    def _player(self, pool: Pool, policy: Policy, restarts: int) -> Player:
        return Player(
            pool, policy, max_steps=self._max_steps, restarts=restarts, penalty=self._penalty
        )

    def _referee(self, pool: Pool) -> Referee:
        return Referee(pool, self._unfinished_reward, FailureBudget(self._max_failure_rate))

    def _connected(self) -> Connection:
        with _connecting:
            if self._connection is None:
                sync = SyncPool(self._endpoints, **self._pool_options)
                self._connection = Connection(sync._opened(), sync._pool, self._referee(sync._pool))
            return self._connection
