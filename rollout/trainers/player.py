"""Plays a trainer's prompts as episodes, with the same agent as an evaluation uses."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from ..agents.builder import AgentBuilder, action_spec_for
from ..agents.chat_tokens import ChatTokenizer
from ..agents.harness.calls import sampled_calls
from ..agents.harness.launcher import AgentLauncher
from ..agents.token_model import Sampler
from ..episodes.episode import Decision, Episode
from ..episodes.policy import EnvInfo
from ..episodes.rules import is_left_out
from ..episodes.runner import PoolRunner
from .connection import Connection, PromptJob, TrainerEnv
from .prompts import messages_of

T = TypeVar("T")

_NO_CALLS = (
    "no_model_calls: the harness played an episode without calling the model, so it has nothing to "
    "train on; the agent must use the base_url and api_key that it is given"
)


class Player:
    """Plays jobs on an open connection, while a trainer's `Sampler` generates the tokens.

    `row_tokens` is the most tokens that the trainer can hold after a row's first prompt.
    """

    takes_schemas = False
    """Whether the trainer can hold one reply to a schema that a harness's agent asks for."""

    def __init__(
        self, connection: Connection, tokenizer: ChatTokenizer, row_tokens: int | None = None
    ) -> None:
        self.connection, self.tokenizer, self._row_tokens = connection, tokenizer, row_tokens
        envs = connection.envs.values()
        self._runners = {  # by env, and by whether they evaluate
            (env, is_evaluation): PoolRunner(env.pool, self._act, rules)
            for env in envs
            for is_evaluation, rules in ((False, env.rules), (True, env.evaluation_rules))
        }
        self._builders: dict[TrainerEnv, AgentBuilder | AgentLauncher] = {}
        self._building = {env: asyncio.Lock() for env in envs}
        # By task index and sample.
        self._agents: dict[tuple[int, int], Callable[[Episode], Awaitable[Decision]]] = {}
        self._error: Exception | None = None
        self.group_numbers = itertools.count()

    async def builder_for(self, job: PromptJob) -> AgentBuilder | AgentLauncher:
        """Return what makes an env's agents. Its first job's task is used to list its tools."""
        async with self._building[job.env]:
            if job.env not in self._builders:
                self._builders[job.env] = await self._open_builder(job)
            return self._builders[job.env]

    async def play_unscored(self, job: PromptJob, sampler: Sampler) -> Episode:
        """Play one episode, and leave its scoring and counting to the caller."""
        builder, key = await self.builder_for(job), (job.job.task_index, job.job.sample)
        prompt, settings = messages_of(job.prompt), self.connection.settings
        if isinstance(builder, AgentLauncher):
            calls = sampled_calls(
                sampler,
                self.tokenizer,
                settings.model,
                self._row_tokens,
                takes_schemas=self.takes_schemas,
            )
            self._agents[key] = builder.policy(calls, prompt)
        else:
            self._agents[key] = builder.for_sampler(sampler, prompt, self._row_tokens)
        try:
            episode = await self._runners[job.env, job.job.is_evaluation].play(job.job)
        finally:
            del self._agents[key]
        if settings.harness and not (episode.turns or is_left_out(episode)):
            self.connection.warn_once(_NO_CALLS)
        return episode

    async def play(self, job: PromptJob, sampler: Sampler) -> Episode:
        """Play, score and count one episode. Raises any error that should stop the training.

        Under `group_score` its reward is not final yet, so the env's `finish_group` counts it.
        """
        episode = await self.play_unscored(job, sampler)
        await job.env.scoring.apply(episode)
        if not job.env.is_scored_in_group(job.job):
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

    async def _open_builder(self, job: PromptJob) -> AgentBuilder | AgentLauncher:
        pool, settings = job.env.pool, self.connection.settings
        harness, options = settings.harness, settings.model
        has_prompt = bool(harness) or any(each["content"] for each in messages_of(job.prompt))
        env = EnvInfo(pool.adapter, pool.schema, pool)
        spec = await action_spec_for(
            options, env, pool.adapter, job.job.task, has_prompt=has_prompt
        )
        if harness is None:
            return AgentBuilder(options, spec, self.tokenizer)
        job.env.has_tools = spec.tools is not None
        return await self.connection.closing.enter_async_context(harness(spec))

    async def _act(self, episode: Episode) -> Decision:
        return await self._agents[episode.task_index, episode.sample](episode)


async def run_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Await `work` on another thread's event loop. Cancelling this cancels the work."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))
