"""An episode whose actions arrive from outside, one tool call at a time."""

import asyncio
from typing import Any

from ...episodes.driven import Driven
from ...episodes.episode import Decision, EndEpisode, Episode, Job
from ...episodes.runner import PoolRunner
from ..hook import Connection


class DrivenEpisode:
    """A runner plays it, so that it ends and is scored like any other. The policy just waits."""

    def __init__(self) -> None:
        self._driven = Driven[Episode]()
        self._driven.question = Episode({})
        self._one_call = asyncio.Lock()  # a model may make several calls in one turn

    @property
    def episode(self) -> Episode:
        return self._driven.result or self._driven.question

    async def start(self, connection: Connection, job: Job) -> None:
        self.job = job
        runner = PoolRunner(connection.pool, self._policy, connection.rules)
        await self._driven.start(runner.play(job))

    async def act(self, action: Any) -> tuple[Any, bool]:
        """The observation, or `None` if the action made no step, and whether it is all over."""
        async with self._one_call:
            before = len(self.episode.steps)
            await self._driven.answer(action)
            stepped = len(self.episode.steps) > before
            return self.episode.observation if stepped else None, self._driven.result is not None

    async def finish(self) -> Episode:
        await self.act(EndEpisode("the model stopped calling tools"))
        return self.episode

    async def aclose(self) -> None:
        await self._driven.aclose()

    async def _policy(self, episode: Episode) -> Any:
        return Decision(await self._driven.ask(episode), reward_if_refused=0.0)
