"""The agent, for a trainer that hands its hook a prompt and generates the tokens itself."""

import asyncio
import itertools
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from rollout_envs.adapters.recognition import has_its_own_words
from rollout_transports.errors import RolloutError

from ..agents.action_spec import Briefing, briefing_for
from ..agents.actions import Actions
from ..agents.agent import Agent
from ..agents.chat_tokens import ChatTokens
from ..agents.options import AgentOptions
from ..agents.token_model import Sampler, TokenModel
from ..episodes.episode import Decision, EndEpisode, Episode, Job
from ..episodes.group import with_seed
from ..episodes.policy import EnvInfo
from ..episodes.runner import PoolRunner
from ..pool.targets import Targets
from ..pool.twins import Twins
from .bridge import Connection, Hook, connected
from .prompts import Prompt, messages_of

T = TypeVar("T")

_OF_THE_AGENT = AgentOptions.model_fields.keys() - {"images", "forfeit_reward"}


class AgentHook(Hook):
    """Its options are the agent's, then a hook's, and the rest the pool's."""

    def __init__(self, endpoints: Targets, restarts: int, /, **options: Any) -> None:
        self._instructions: str | None = options.pop("instructions", None)
        agent = {name: options.pop(name) for name in _OF_THE_AGENT if name in options}
        super().__init__(endpoints, restarts, **options)
        self._agent = AgentOptions(**agent)


class Prompting:
    """Turns a trainer's prompts into episodes, on an open connection of the hook's."""

    def __init__(self, hook: AgentHook, connection: Connection, tokens: ChatTokens) -> None:
        self.connection, self.options = connection, hook._agent
        self._instructions, self.tokens = hook._instructions, tokens
        self._met: tuple[Actions, str] | None = None
        self._meeting = asyncio.Lock()

    def task_of(self, prompt: Prompt, row: Mapping[str, Any]) -> dict[str, Any]:
        """With its dataset row's `seed` and `meta` columns, where it has none of its own."""
        names = ("seed", *self.connection.rules.meta)
        columns = {name: row[name] for name in names if row.get(name) is not None}
        return columns | dict(self.connection.task_for(prompt))

    def job(
        self,
        prompt: Prompt,
        row: Mapping[str, Any],
        group: int,
        sample: int,
        size: int,
        *key: object,
    ) -> Job:
        """Of a group of `size`. A task with no seed gets one from `key` and the prompt."""
        rules = self.connection.rules
        twins = Twins(size, str(group)) if rules.same_start and size > 1 else None
        return rules.job(with_seed(self.task_of(prompt, row), *key, prompt), group, sample, twins)

    async def runner(
        self,
        sampler: Sampler,
        prompts: Mapping[int, Prompt],
        first: Job,
        usual_tokens: int | None = None,
    ) -> PoolRunner:
        """`prompts` are keyed by `task_index`. `usual_tokens` stands in for `episode_tokens`."""
        actions, told = await self._meet(first.task, prompts[first.task_index])
        budget = self.options.episode_tokens or usual_tokens
        options = self.options.model_copy(update={"episode_tokens": budget})
        model = TokenModel(self.tokens, sampler, options.thinking == "strip")
        agent = Agent(model, lambda it: messages_of(prompts[it.task_index], told), actions, options)
        policy = agent if self.options.episode_tokens else partial(_within_a_row, agent)
        return PoolRunner(self.connection.pool, policy, self.connection.rules)

    async def play(
        self, job: Job, prompt: Prompt, sampler: Sampler, usual_tokens: int | None = None
    ) -> Episode:
        """One episode, scored and counted. Raises what should stop the training."""
        runner = await self.runner(sampler, {job.task_index: prompt}, job, usual_tokens)
        episode = await runner.play(job)
        await self.connection.scoring.apply(episode)
        self.connection.count(job, episode)
        return episode

    async def _meet(self, task: Mapping[str, Any], prompt: Prompt) -> tuple[Actions, str]:
        """The env's actions and the instructions. Some envs list their tools only after a reset."""
        async with self._meeting:
            if self._met is None:
                briefing, given = await self._briefing(task), self._instructions
                has_text = any(each["content"] for each in messages_of(prompt, ""))
                if given is None and not (has_text or self.options.template):
                    briefing.require_actions()
                actions = Actions(briefing, plain_text=self.options.plain_text)
                self._met = actions, actions.instructions() if given is None else given
            return self._met

    async def _briefing(self, task: Mapping[str, Any]) -> Briefing:
        pool = self.connection.pool
        env = EnvInfo(pool.adapter, pool.schema, pool)
        if self._instructions is None or self.options.plain_text:
            return await briefing_for(env, pool.adapter, task)
        if not has_its_own_words(pool.adapter):
            with suppress(RolloutError):  # given instructions, a server needs no /schema
                return await briefing_for(env, pool.adapter, task)
        return Briefing(pool.adapter)


async def _within_a_row(agent: Agent, episode: Episode) -> Decision:
    """Running out of the trainer's row is a forfeit, like a full context. Else rambling pays."""
    try:
        return await agent(episode)
    except EndEpisode as end:
        end.decision = end.decision or Decision(None, info={"finish_reason": "context"})
        raise


class PromptingThread(Prompting):
    """On the pool's own thread, for a trainer that has event loops of its own.

    Such a trainer logs an episode's error and goes on, so the first is kept for `check` to raise.
    """

    def __init__(self, hook: AgentHook, tokens: ChatTokens, context_size: int) -> None:
        super().__init__(hook, connected(hook), tokens)
        self.context_size, self.group_numbers = context_size, itertools.count()
        self.loop = self.connection.thread.call(asyncio.get_running_loop)
        self.error: Exception | None = None

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return await run_on(self.loop, work)
        except Exception as error:
            self.error = self.error or error
            raise

    def check(self) -> None:
        if self.error is not None:
            raise self.error


async def run_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """On another thread's loop. Cancelling this cancels the work."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))
