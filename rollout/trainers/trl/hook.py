"""What the three hooks share: where the env is, how episodes are scored, and a lazy connection."""

import threading
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any, Self

from rollout_transports.loop_thread import LoopThread

from ...episodes.doubts import KINDS, Warner
from ...episodes.episode import Episode, Job
from ...episodes.group import meta_names, require_tasks
from ...episodes.rules import (
    MAX_FAILURE_RATE,
    REWARD,
    FailureBudget,
    Rules,
    is_left_out,
)
from ...episodes.scoring import Score, Scoring
from ...episodes.tool_errors import tool_errors
from ...pool.context import Counters, PoolStats
from ...pool.pool import Pool, context_of
from ...pool.targets import Targets
from .prompts import dataset_of

_connecting = threading.Lock()


class Connection:
    """A pool, with what a hook keeps count of while it is open."""

    def __init__(self, hook: "Hook") -> None:
        self.pool = Pool(hook._endpoints, **hook._pool_options)
        self.scoring = Scoring(self.pool.adapter, *hook._scores)
        self.scoring.require_fit(self.pool)
        self.rules = replace(hook._rules, reads=self.scoring.reads)
        self._budget = FailureBudget(hook._max_failure_rate, training=True)
        self._warner = Warner(self.pool.adapter.volatile, grouped=True)
        self._reported = asdict(Counters())

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with self.pool, self.scoring.opened(self.pool.adapter) as self.scoring:
            yield

    def observe(self, episode: Episode) -> None:
        """Raises `TooManyFailures` when training should stop."""
        job = Job(episode.task, episode.task_index, episode.sample, episode.meta)
        self._warner.observe(job, episode)
        self._budget.spend(episode)

    def metrics(self, episodes: Sequence[Episode], *, suffix: str = "") -> dict[str, float]:
        """Shares of these episodes, and what the pool has counted since the last call."""
        totals = asdict(context_of(self.pool).counters)
        before, self._reported = self._reported, totals
        doubted = {each.kind for each in self._warner.doubts}
        scores = {
            name: [value for each in episodes if (value := each.metrics.get(name)) is not None]
            for name in self.scoring.scorers
            if name != REWARD
        }
        return {
            **{f"doubts/{kind}": float(kind in doubted) for kind in KINDS},
            **{f"metrics/{name}": fmean(each) for name, each in scores.items() if each},
            **{f"pool/{name}{suffix}": float(totals[name] - before[name]) for name in totals},
            "pool/open": float(self.pool.stats().open),
            "episodes/failed": fmean(map(is_left_out, episodes)),
            "episodes/unfinished": fmean(each.outcome == "truncated" for each in episodes),
            "episodes/restarted": fmean(each.attempts > 1 for each in episodes),
            "episodes/tool_errors": fmean(len(tool_errors(each.steps)) for each in episodes),
        }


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
        meta: Iterable[str] = (),
        same_start: bool = False,
        **pool_options: Any,
    ) -> None:
        self._endpoints = endpoints  # as given, since an adapter's name pickles and it may not
        self._pool_options = {"size": size, **pool_options}
        self._rules = Rules(
            max_steps=max_steps,
            restarts=restarts,
            penalty=penalty,
            unfinished_reward=unfinished_reward,
            meta=meta_names(meta),
            same_start=same_start,
        )
        self._scores = score, metrics, missing_reward
        self._max_failure_rate = max_failure_rate
        self._open: tuple[LoopThread, Connection] | None = None
        Connection(self)  # bad settings fail now, not once a model has loaded

    @staticmethod
    def dataset(tasks: Iterable[Mapping[str, Any]], *, prompt: str = "") -> Any:
        """A `train_dataset` with one row per task. `prompt` comes before the env's own text.

        Raises `UsageError` if there is no task, or one is not JSON.
        """
        require_tasks(tasks)
        return dataset_of(tasks, prompt)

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
