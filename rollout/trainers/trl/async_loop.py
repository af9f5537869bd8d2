"""Episodes for `AsyncGRPOTrainer`, played in its rollout process."""

import asyncio
import dataclasses
import itertools
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any, ClassVar, cast

from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, Rollout, TurnRecord

from rollout_transports.errors import UsageError

from ...agents.chat import Chat, Messages
from ...agents.chat_tokens import ChatTokens
from ...episodes.episode import Episode, Turn
from ...episodes.group import Assembler, with_seed
from ...episodes.rules import is_left_out, training_reward
from ...episodes.runner import PoolRunner
from ...pool.twins import Twins
from . import shim
from .hook import Connection
from .prompts import Prompt
from .rollout_func import Rollouts, prompting_of

_RECORD = "record"


class RolloutLoop(AsyncRolloutLoop):
    """Subclass it at module level with `env = Rollouts(...)`, and make that the `loop_cls`."""

    env: ClassVar[Rollouts]

    async def setup(self) -> None:
        """Open the pool. Raises `UsageError` if there is no `env`, or the trainer has `tools`."""
        env = getattr(self, "env", None)
        if not isinstance(env, Rollouts):
            raise UsageError(f"{type(self).__name__} names no env; give it `env = Rollouts(...)`")
        if self.tools:
            raise UsageError("a RolloutLoop plays whole episodes; drop the trainer's `tools`")
        self._tokens = ChatTokens(self.tokenizer, self.eos_token_ids, self.chat_template_kwargs)
        async with AsyncExitStack() as stack:  # trl calls close only if setup succeeds
            self._connection = connection = Connection(env)
            await stack.enter_async_context(connection.opened())
            self._prompts: dict[int, Prompt] = {}
            self._prompting = prompting_of(env)
            self._runner: PoolRunner | None = None
            self._meeting = asyncio.Lock()
            self._groups = Assembler(self.config.num_generations)
            self._started = itertools.count()
            self._opened = stack.pop_all()

    async def close(self) -> None:
        """Free every session."""
        await self._opened.aclose()

    async def generate_one(self, prompt: Messages, tools: list[Any], group_id: int = 0) -> Rollout:
        """Play one episode of the prompt's task. One that failed comes back empty and unscored."""
        task = with_seed(self._prompting.task(prompt), self.config.seed, group_id, prompt)
        sample = next(self._started) % self.config.num_generations  # a group starts all in a row
        self._prompts[group_id] = prompt
        runner = await self._meet(task)
        rules = self._connection.rules
        twins = Twins(self.config.num_generations, str(group_id)) if rules.same_start else None
        episode = await runner.play(rules.job(task, group_id, sample, twins))
        await self._connection.scoring.apply(episode)
        if self._groups.add(episode):
            del self._prompts[group_id]
        self._connection.observe(episode)
        shim.push_metrics(self, self._connection.metrics([episode], suffix="_count"))
        if is_left_out(episode):
            return Rollout([{"role": "assistant", "content": ""}], [], [])
        turns = list(map(_record, episode.turns))
        written = [token for turn in turns for token in turn.output_ids]
        return Rollout(_messages(episode), written, turns, reward=training_reward(episode))

    def compute_advantages(self, group: Any) -> Any:
        """Takes failed episodes out of the baseline, whatever the reward functions gave them."""
        for row, written in enumerate(group.completions_ids):
            if not written and group.rollout_rewards[row] is None:
                group.rewards[row] = float("nan")
        return super().compute_advantages(group)

    async def _meet(self, task: Mapping[str, Any]) -> PoolRunner:
        """Not in `setup`, which has no task with which to ask an env for its tools."""
        async with self._meeting:
            if self._runner is None:
                connection = self._connection
                self._prompting = await self._prompting.for_env(connection.pool, task)
                self._runner = self._prompting.runner(
                    connection, self._tokens, self._turn, self._prompts
                )
            return self._runner

    async def _turn(self, prompt_ids: list[int]) -> Turn:
        version = self.model_version
        record = await self.generate_one_turn(prompt_ids)
        return Turn(
            completion_ids=record.output_ids, policy_version=version, extra={_RECORD: record}
        )


def _messages(episode: Episode) -> Messages:
    """The conversation after the prompt, which ends on the model's last turn."""
    said: Messages = []
    for turn, following in itertools.zip_longest(episode.turns, episode.turns[1:]):
        said.append({"role": "assistant", "content": turn.text})
        said += cast(Chat, following.messages).body[-1:] if following else []
    return said


def _record(turn: Turn) -> TurnRecord:
    """The sampler's own record, cut to what the token budget kept."""
    record: TurnRecord = turn.extra[_RECORD]
    kept = len(turn.completion_ids or ())
    cut = {
        name: value[:kept]
        for name, value in vars(record).items()
        if name.startswith("output_") and value is not None
    }
    return dataclasses.replace(record, **cut)
