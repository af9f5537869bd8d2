"""What all trainers' hooks share: the env, how it is scored and recorded, and a lazy connection."""

import copy
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, closing
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeVar

from rollout_transports.loop_thread import LoopThread

from ..episodes.episode import Episode, Job
from ..episodes.rules import MAX_FAILURE_RATE
from ..episodes.scoring import SCORE_TIMEOUT, Score
from ..pool.context import PoolStats
from ..pool.pool import Pool
from ..pool.targets import Targets
from ..training.record import Record
from ..training.training_env import PlayOptions, TrainingEnv

H = TypeVar("H", bound="Hook")

_connecting = threading.Lock()


class Connection(TrainingEnv):
    """A hook's pool and record, and what it keeps count of while they are open."""

    def __init__(self, hook: "Hook") -> None:
        super().__init__(Pool(hook._endpoints, **hook._pool_options), hook._options)
        self.record = Record(hook._out, hook._keep)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        with closing(self.record):
            async with self.pool, self.scoring_opened():
                yield

    def count(self, job: Job, episode: Episode) -> None:
        """Raises `TooManyFailures` when training should stop."""
        self.meter.add(episode)
        self.observe(job, episode)
        self.budget.spend(episode)


class Hook:
    """It pickles, and connects when it is first used. Leave its `with` block or call `close`."""

    def __init__(
        self,
        endpoints: Targets,
        restarts: int,
        /,
        *,
        size: int = 256,
        max_steps: int | None = None,
        unfinished_reward: float = 0.0,
        penalty: float | None = None,
        max_failure_rate: float = MAX_FAILURE_RATE,
        score: Score | None = None,
        metrics: Mapping[str, Score] | None = None,
        missing_reward: float | None = None,
        score_timeout: float = SCORE_TIMEOUT,
        meta: Iterable[str] = (),
        same_start: bool = False,
        out: str | PathLike[str] | None = None,
        keep: float = 1.0,
        on_episode: Callable[[Episode], object] | None = None,
        **pool_options: Any,
    ) -> None:
        self._endpoints = endpoints  # as given, since an adapter's name pickles and it may not
        self._pool_options = {"size": size, **pool_options}
        self._options = PlayOptions(
            max_steps=max_steps,
            restarts=restarts,
            penalty=penalty,
            unfinished_reward=unfinished_reward,
            max_failure_rate=max_failure_rate,
            score=score,
            metrics=metrics,
            missing_reward=missing_reward,
            score_timeout=score_timeout,
            meta=meta,
            same_start=same_start,
            on_episode=on_episode,
        )
        self._out, self._keep = out, keep
        self._open: tuple[LoopThread, Connection] | None = None
        Connection(self)  # bad settings fail now, not once a model has loaded

    def stats(self) -> PoolStats:
        """What its pool has counted since it connected."""
        return self._open[1].pool.stats() if self._open else PoolStats()

    def close(self) -> None:
        """Free every session. Using it again connects again."""
        was, self._open = self._open, None
        if was is not None:
            was[0].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open": None}


def connected(hook: Hook) -> tuple[LoopThread, Connection]:
    """The hook's connection, and the thread on which its pool is open."""
    with _connecting:
        if hook._open is None:
            connection = Connection(hook)
            hook._open = LoopThread.holding(connection.opened()), connection
        return hook._open


def recording_under(hook: H, name: str) -> H:
    """A copy that stores its episodes in this subdirectory of `out`, which has only one writer."""
    own = copy.copy(hook)
    own._out = None if hook._out is None else Path(hook._out, name)
    return own
