"""An episode whose actions arrive from outside, one tool call at a time."""

import asyncio
from typing import Any

from rollout_transports.concurrency import TaskOwner

from ...episodes.episode import Decision, EndEpisode, Episode, Job
from ...episodes.runner import PoolRunner
from .hook import Connection


class DrivenEpisode:
    """A runner plays it, so that it ends and is scored like any other. The policy just waits."""

    def __init__(self) -> None:
        self.episode = Episode({})
        self._tasks = TaskOwner()
        self._one_call = asyncio.Lock()  # a model may make several calls in one turn
        self._actions: asyncio.Queue[Any] = asyncio.Queue()
        self._idle = asyncio.Event()

    async def start(self, connection: Connection, job: Job) -> None:
        runner = PoolRunner(connection.pool, self._policy, connection.rules)
        self._playing = self._tasks.spawn(runner.play(job))
        self._playing.add_done_callback(lambda _: self._idle.set())
        await self._settle()

    async def act(self, action: Any) -> tuple[Any, bool]:
        """The observation, or `None` if the action made no step, and whether it is all over."""
        async with self._one_call:
            before = len(self.episode.steps)
            if not self._playing.done():
                self._idle.clear()
                self._actions.put_nowait(action)
            await self._settle()
            stepped = len(self.episode.steps) > before
            return self.episode.observation if stepped else None, self._playing.done()

    async def finish(self) -> Episode:
        await self.act(EndEpisode("the model stopped calling tools"))
        return self.episode

    async def aclose(self) -> None:
        await self._tasks.aclose()

    async def _settle(self) -> None:
        """If the play has raised, so does every call from then on."""
        await self._idle.wait()
        if self._playing.done():
            self.episode = self._playing.result()

    async def _policy(self, episode: Episode) -> Any:
        self.episode = episode
        self._idle.set()
        if isinstance(action := await self._actions.get(), EndEpisode):
            raise action
        return Decision(action, reward_if_refused=0.0)
