"""The fast path: a whole batch of episodes at once, as `GRPOTrainer`'s `rollout_func`."""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from rollout_envs.recognition import has_its_own_words
from rollout_transports.errors import RolloutError, UsageError

from ...agents.actions import Actions
from ...agents.agent import Agent
from ...agents.briefing import Briefing, briefing_for
from ...agents.chat import Chats
from ...agents.chat_tokens import ChatTokens
from ...agents.options import AgentOptions
from ...agents.token_model import TokenModel
from ...agents.tokens import flatten
from ...episodes.episode import Episode, Turn
from ...episodes.policy import EnvInfo
from ...episodes.rules import RESTARTS, is_left_out, training_reward
from ...episodes.runner import PoolRunner
from ...pool.arguments import require_counts
from ...pool.pool import Pool
from ...pool.targets import Targets
from . import shim
from .batches import Batches
from .hook import Connection, Hook, connected
from .prompts import Prompt, messages_of, task_in
from .turns import GenerateMany, Turns

_OF_THE_AGENT = AgentOptions.model_fields.keys() - {"images", "forfeit_reward"}


@dataclass(frozen=True)
class Prompting:
    """How a `Rollouts` turns trl's prompts into episodes, on either of its trainers."""

    task: Callable[[Any], Mapping[str, Any]]
    instructions: str | None
    options: AgentOptions
    briefing: Briefing | None = None

    async def for_env(self, pool: Pool, task: Mapping[str, Any]) -> "Prompting":
        """`task` is for an env that lists its tools only after a reset."""
        env = EnvInfo(pool.adapter, pool.schema, pool)
        if self.instructions is None or self.options.plain_text:
            return replace(self, briefing=await briefing_for(env, pool.adapter, task))
        if not has_its_own_words(pool.adapter):
            with suppress(RolloutError):  # given instructions, a server needs no /schema
                return replace(self, briefing=await briefing_for(env, pool.adapter, task))
        return replace(self, briefing=Briefing(pool.adapter))

    def runner(
        self,
        connection: Connection,
        tokens: ChatTokens,
        generate: Callable[[list[int]], Awaitable[Turn]],
        prompts: Mapping[int, Prompt],
        usual_tokens: int | None = None,
    ) -> PoolRunner:
        """`prompts` are keyed by `task_index`."""
        assert self.briefing is not None
        budget = self.options.episode_tokens or usual_tokens
        options = self.options.model_copy(update={"episode_tokens": budget})
        actions = Actions(self.briefing, plain_text=options.plain_text)
        told = actions.instructions() if self.instructions is None else self.instructions
        chats = Chats(
            lambda episode: messages_of(prompts[episode.task_index], told),
            self.briefing.adapter,
            options,
        )
        model = TokenModel(tokens, _Trainers(generate), options.thinking == "strip")
        return PoolRunner(connection.pool, Agent(model, chats, actions, options), connection.rules)


@dataclass(frozen=True)
class _Trainers:
    """The trainer's own generation, which takes no limit for one prompt."""

    ask: Callable[[list[int]], Awaitable[Turn]]

    async def context_size(self) -> float:
        return math.inf

    async def generate(self, prompt: list[int], room: float, episode: Episode) -> Turn:
        return await self.ask(prompt)


@dataclass(frozen=True, slots=True)
class _Known:
    """What is kept about the trainer from one batch to the next."""

    batches: Batches
    tokens: ChatTokens
    prompting: Prompting


class Rollouts(Hook):
    """Pass it as `rollout_func`, and its `reward` among the `reward_funcs`.

    It pickles, and connects when it is first used. Leave its `with` block or call `close`.

    Args:
        endpoints: As for `Pool`.
        task: Maps a prompt to reset arguments, for a dataset that `dataset` did not make.
        instructions: Replaces the adapter's, and an MCP env's list of tools.
        max_tokens: Bounds an episode after its first prompt, as `episode_tokens` does.
        generate: `generate(prompts, trainer)` replaces the trainer's generation.
        max_wait: Seconds that ready episodes wait for slow ones. By default, as long as the last
            generation took.
        restarts: As for `collect`.
        **options: `unfinished_reward` is added to an episode that the model did not bring to its
            end: it gave no valid action, stopped, or ran out of steps or tokens. `template`,
            `observations`, `show_metadata`, `plain_text`, `reprompts` and `episode_tokens` are as
            for `ModelPolicy`, and in a `RolloutLoop` so are `history` and `thinking`. `max_steps`,
            `penalty`, `max_failure_rate`, `score`, `metrics`, `missing_reward`, `meta` and
            `same_start` are as for `collect`. The rest go to the `Pool`.

    Raises:
        UsageError: An argument is bad, or the trainer's settings would bias the gradient.
    """

    def __init__(
        self,
        endpoints: Targets,
        *,
        task: Callable[[Any], Mapping[str, Any]] = task_in,
        instructions: str | None = None,
        max_tokens: int | None = None,
        generate: GenerateMany = shim.generate,
        max_wait: float | None = None,
        restarts: int = RESTARTS,
        **options: Any,
    ) -> None:
        require_counts(max_tokens=max_tokens)
        if not callable(task):
            raise UsageError("task is a function of the prompt; for a list of tasks, use dataset")
        agent = {name: options.pop(name) for name in _OF_THE_AGENT if name in options}
        super().__init__(endpoints, restarts, **options)
        agent = {"episode_tokens": max_tokens, **agent}
        self._prompting = Prompting(task, instructions, AgentOptions(**agent))
        self._generate = generate
        self._max_wait = max_wait
        self._known: _Known | None = None

    def __call__(self, prompts: Sequence[Prompt], trainer: Any) -> dict[str, Any]:
        thread, connection = connected(self)
        tasks = list(map(self._prompting.task, prompts))
        known = self._meet(trainer, tasks[0])
        known.batches.begin()
        jobs = [
            known.batches.job(row, len(prompts), tasks[row], prompt)
            for row, prompt in enumerate(prompts)
        ]
        turns = Turns(thread, trainer, self._generate, self._max_wait)
        by_index = {job.task_index: prompt for job, prompt in zip(jobs, prompts, strict=True)}
        runner = known.prompting.runner(
            connection, known.tokens, turns.ask, by_index, trainer.max_completion_length
        )
        episodes = turns.play(runner, connection.scoring, jobs, connection.pool.size)
        known.batches.end(episodes, connection)
        return _rows(episodes, trainer.eos_token_ids[0])

    @staticmethod
    def reward(episode: Sequence[Episode], **kwargs: Any) -> list[float | None]:
        """The env's reward for each row. Any reward function can take `episode` in this way."""
        return list(map(training_reward, episode))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_known": None}

    def _meet(self, trainer: Any, task: Mapping[str, Any]) -> _Known:
        if self._known is not None and self._known.batches.trainer is trainer:
            return self._known
        if trainer.tools:
            raise UsageError("Rollouts plays whole episodes; drop `tools`, or use ToolEnvs instead")
        if (options := self._prompting.options).history is not None or options.thinking == "strip":
            raise UsageError(
                "history and thinking='strip' give an episode several rows, and GRPOTrainer takes "
                "one; leave them out, or use a RolloutLoop"
            )
        shim.check_sampling(trainer)
        thread, connection = connected(self)
        self._known = _Known(
            Batches(trainer, connection.rules),
            ChatTokens(
                trainer.processing_class, trainer.eos_token_ids, trainer.chat_template_kwargs
            ),
            thread.run(self._prompting.for_env, connection.pool, task),
        )
        shim.unscore(trainer, lambda rows: [is_left_out(row["episode"]) for row in rows])
        return self._known


def prompting_of(env: Rollouts) -> Prompting:
    return env._prompting


def _rows(episodes: list[Episode], eos: int) -> dict[str, Any]:
    """One row each. An episode with nothing to train on gets one token, which is masked."""
    records = [None if is_left_out(episode) else flatten(episode) for episode in episodes]
    records = [record if record and record.completion_ids else None for record in records]
    logprobs = [record.logprobs if record else [0.0] for record in records]
    return {
        "prompt_ids": [record.prompt_ids if record else [eos] for record in records],
        "completion_ids": [record.completion_ids if record else [eos] for record in records],
        "env_mask": [record.mask if record else [0] for record in records],
        "logprobs": None if None in logprobs else logprobs,
        "episode": episodes,
    }
