"""Episodes for `AsyncGRPOTrainer`, played in its rollout process."""

import asyncio
import dataclasses
import itertools
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any, ClassVar

from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, Rollout, TurnRecord

from rollout_transports.errors import UsageError

from ...agents.agent import ContextFull
from ...agents.chat import Messages, said_in
from ...agents.chat_tokens import ChatTokens
from ...episodes.episode import Episode, Turn
from ...episodes.rules import is_left_out, training_reward
from ..agent_hook import Prompting
from ..hook import Connection
from . import shim
from .rollout_func import Rollouts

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
        tokens = ChatTokens(self.tokenizer, self.eos_token_ids, self.chat_template_kwargs)
        connection = Connection(env)
        self._prompting, self._sampler = Prompting(env, connection, tokens), _Sampler(self)
        self._started = itertools.count()
        self._rows = shim.watch_rows(self)
        self._opened = AsyncExitStack()
        await self._opened.enter_async_context(connection.opened())

    async def close(self) -> None:
        """Free every session."""
        await self._opened.aclose()

    async def generate_one(self, prompt: Messages, tools: list[Any], group_id: int = 0) -> Rollout:
        """Play one episode of the prompt's task. One that failed comes back empty and unscored."""
        prompting, size = self._prompting, self.config.num_generations
        sample = next(self._started) % size  # a group starts all in a row
        row = self._rows.pop(group_id, {}) if sample == size - 1 else self._rows.get(group_id, {})
        job = prompting.job(prompt, row, group_id, sample, size, self.config.seed, group_id)
        connection, version = prompting.connection, self.model_version
        connection.record.go_on_from(connection.cell, version)
        episode = await prompting.play(job, prompt, self._sampler)
        prompting.record(job, episode, size, version)
        shim.push_metrics(self, connection.metrics(suffix="_count"))
        if is_left_out(episode):
            return Rollout([{"role": "assistant", "content": ""}], [], [])
        turns = list(map(_record, episode.turns))
        written = [token for turn in turns for token in turn.output_ids]
        return Rollout(said_in(episode), written, turns, reward=training_reward(episode))

    def compute_advantages(self, group: Any) -> Any:
        """Takes failed episodes out of the baseline, whatever the reward functions gave them."""
        for row, written in enumerate(group.completions_ids):
            if not written and group.rollout_rewards[row] is None:
                group.rewards[row] = float("nan")
        return super().compute_advantages(group)


class _Sampler:
    def __init__(self, loop: AsyncRolloutLoop) -> None:
        self._loop = loop
        self._size: float | None = None
        self._asking = asyncio.Lock()

    async def context_size(self) -> float:
        async with self._asking:
            self._size = self._size or await shim.served_context_size(self._loop)
        return self._size

    async def generate(
        self, prompt: list[int], room: float, episode: Episode, stop_ids: Sequence[int] = ()
    ) -> Turn:
        if len(prompt) + self._loop.config.max_completion_length > await self.context_size():
            raise ContextFull(  # which vLLM would refuse, since trl always asks for that many
                f"the chat has {len(prompt):,} tokens, which leaves no room in the model's context "
                "for max_completion_length more; lower that, or use a longer context"
            )
        version = self._loop.model_version
        record = await self._loop.generate_one_turn(prompt)
        return Turn(
            completion_ids=record.output_ids, policy_version=version, extra={_RECORD: record}
        )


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
