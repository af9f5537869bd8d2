"""What all trainers' hooks share: the env, how it is scored and recorded, and a lazy connection."""

import threading
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, closing
from os import PathLike
from typing import Any, Self

from rollout_transports.errors import UsageError
from rollout_transports.loop_thread import LoopThread

from ..collection.record import Record
from ..collection.training_env import TrainingEnv
from ..episodes.episode import Episode, Job
from ..episodes.rules import REWARD, ended_by_env
from ..options import PlayOptions
from ..pool.context import PoolStats
from ..pool.pool import Pool
from ..pool.targets import Targets
from .prompts import task_in

_OF_PLAY = PlayOptions.model_fields.keys() - {
    "restarts",
    "policy_timeout",
}  # the trainer runs the policy
_connecting = threading.Lock()


class Connection(TrainingEnv):
    """A hook's pool and record, and what it keeps count of while they are open."""

    thread: LoopThread
    """The one that its pool is open on, if it came from `connected`."""

    def __init__(self, hook: "Hook") -> None:
        super().__init__(Pool(hook._endpoints, **hook._pool_options), hook._options)
        self.record, self.task_for = Record(hook._out, hook._keep), hook._task
        self.env_ends = False
        """Whether the env has been seen to bring an episode to its end."""
        self.has_tools = True
        """Whether the model calls the env's own tools, and so is expected to end on an answer."""
        self.reads_answers = self.scoring.scorers[REWARD].function is not None
        """Whether a function of the user's has a say in the reward, and so can judge an answer."""

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        with closing(self.record):
            async with self.pool, self.scoring_opened():
                yield

    def count(self, job: Job, episode: Episode) -> None:
        """Raises `TooManyFailures` when training should stop."""
        self.env_ends |= bool(episode.steps) and episode.outcome == "done" and ended_by_env(episode)
        self.meter.add(episode)
        self.observe(job, episode)
        self.budget.spend(episode)

    def has_quit(self, episode: Episode) -> bool:
        """An answer counts too, unless it is how this env's episodes are meant to end."""
        if episode.answer is None:
            return super().has_quit(episode)
        if self.has_tools:
            is_meant = self.reads_answers or not self.env_ends
        else:
            is_meant = self.reads_answers and not self.env_ends
        return self.steps_cost and episode.bonus is None and not is_meant


class Hook:
    """It pickles, and connects when it is first used. Leave its `with` block or call `close`."""

    _met: Any = None
    """What a subclass keeps about its trainer. Like the connection, it is not pickled."""

    def __init__(
        self,
        endpoints: Targets,
        restarts: int,
        /,
        *,
        task: Callable[[Any], Mapping[str, Any]] = task_in,
        size: int = 256,
        out: str | PathLike[str] | None = None,
        keep: float = 1.0,
        **options: Any,
    ) -> None:
        """`options` are those of `PlayOptions`, and the rest are the pool's."""
        if not callable(task):
            raise UsageError("task is a function; for a list of tasks, use dataset")
        self._task = task
        self._endpoints = endpoints  # as given, since an adapter's name pickles and it may not
        own = {name: options.pop(name) for name in _OF_PLAY & options.keys()}
        self._options = PlayOptions(restarts=restarts, **own)
        self._pool_options = {"size": size, **options}
        self._out, self._keep = out, keep
        self._open: Connection | None = None
        Connection(self)  # bad settings fail now, not once a model has loaded

    def stats(self) -> PoolStats:
        """What its pool has counted since it connected."""
        return self._open.pool.stats() if self._open else PoolStats()

    def close(self) -> None:
        """Free every session. Using it again connects again."""
        was, self._open = self._open, None
        if was is not None:
            was.thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open": None, "_met": None}


def connected(hook: Hook) -> Connection:
    """The hook's connection, open on a thread of its own."""
    with _connecting:
        if hook._open is None:
            connection = Connection(hook)
            connection.thread = LoopThread.holding(connection.opened())
            hook._open = connection
        return hook._open
