"""Plays a trainer's prompts as episodes, with the same agent as an evaluation uses."""

import asyncio
import itertools
from collections.abc import Coroutine
from typing import Any, TypeVar

from ..agents.agent import Agent
from ..agents.builder import AgentBuilder, action_spec_for
from ..agents.chat_tokens import ChatTokenizer
from ..agents.token_model import Sampler
from ..episodes.episode import Decision, Episode
from ..episodes.policy import EnvInfo
from ..episodes.runner import PoolRunner
from .connection import Connection, PromptJob, TrainerEnv
from .prompts import messages_of

T = TypeVar("T")


class Player:
    """Plays jobs on an open connection, while a trainer's `Sampler` generates the tokens.

    `row_tokens` is the most tokens that the trainer can hold after an episode's first prompt.
    """

    def __init__(
        self, connection: Connection, tokenizer: ChatTokenizer, row_tokens: int | None = None
    ) -> None:
        self.connection, self.tokenizer, self._row_tokens = connection, tokenizer, row_tokens
        envs = connection.envs.values()
        self._runners = {env: PoolRunner(env.pool, self._act, env.rules) for env in envs}
        self._builders: dict[TrainerEnv, AgentBuilder] = {}
        self._building = {env: asyncio.Lock() for env in envs}
        self._agents: dict[tuple[int, int], Agent] = {}  # by task index and sample
        self._error: Exception | None = None
        self.group_numbers = itertools.count()

    async def builder_for(self, job: PromptJob) -> AgentBuilder:
        """Return the builder of an env's agents. Its first job's task is used to list its tools."""
        async with self._building[job.env]:
            if job.env not in self._builders:
                pool, options = job.env.pool, self.connection.settings.model
                has_prompt = any(each["content"] for each in messages_of(job.prompt))
                env = EnvInfo(pool.adapter, pool.schema, pool)
                spec = await action_spec_for(
                    options, env, pool.adapter, job.job.task, has_prompt=has_prompt
                )
                self._builders[job.env] = AgentBuilder(options, spec, self.tokenizer)
            return self._builders[job.env]

    async def play_unscored(self, job: PromptJob, sampler: Sampler) -> Episode:
        """Play one episode, and leave its scoring and counting to the caller."""
        builder, key = await self.builder_for(job), (job.job.task_index, job.job.sample)
        self._agents[key] = builder.for_sampler(sampler, messages_of(job.prompt), self._row_tokens)
        try:
            return await self._runners[job.env].play(job.job)
        finally:
            del self._agents[key]

    async def play(self, job: PromptJob, sampler: Sampler) -> Episode:
        """Play, score and count one episode. Raises any error that should stop the training."""
        episode = await self.play_unscored(job, sampler)
        await job.env.scoring.apply(episode)
        job.env.count(job.job, episode)
        return episode

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work` on the connection's loop, for a trainer that has event loops of its own.

        Such a trainer logs an episode's error and goes on, so the first is kept for `check`.
        """
        try:
            return await run_on(self.connection.loop, work)
        except Exception as error:
            self._error = self._error or error
            raise

    def check(self) -> None:
        """Raise the first error that `run` has met, if there is one."""
        if self._error is not None:
            raise self._error

    async def _act(self, episode: Episode) -> Decision:
        return await self._agents[episode.task_index, episode.sample](episode)


async def run_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Await `work` on another thread's event loop. Cancelling this cancels the work."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))
