"""Episodes for `AsyncGRPOTrainer`, played in its rollout process."""

import asyncio
import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any, ClassVar

from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, Rollout, TurnRecord

from rollout_transports.errors import UsageError

from ...agents.chat import Messages, said_in
from ...agents.chat_tokens import ChatTokens
from ...episodes.episode import Episode, Job, Turn
from ...episodes.rules import fair_rewards, is_left_out, training_reward
from ..bridge import Connection
from ..player import Prompting
from . import shim
from .rollout_func import Rollouts

_RECORD = "record"


class RolloutLoop(AsyncRolloutLoop):
    """Subclass it at module level with `env = Rollouts(...)`, and make that the `loop_cls`."""

    env: ClassVar[Rollouts]
    eos_token_ids: list[int]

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
        self.eos_token_ids = tokens.stop_ids
        connection.reads_answers |= bool(self.reward_funcs)
        self._ended = defaultdict[int, list[tuple[Job, Episode, list[int]]]](list)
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
        connection = prompting.connection
        connection.record.go_on_from(connection.cell, self.model_version)
        episode = await prompting.play(job, prompt, self._sampler)
        shim.push_metrics(self, connection.metrics(suffix="_count"))
        turns = [] if is_left_out(episode) else list(map(_record, episode.turns))
        written = [token for turn in turns for token in turn.output_ids]
        self._ended[group_id].append((job, episode, written))
        said = said_in(episode) if turns else [{"role": "assistant", "content": ""}]
        return Rollout(said, written, turns, reward=training_reward(episode))

    def compute_advantages(self, group: Any) -> Any:
        """Leave out failed episodes and lower quitting ones, whatever the reward functions gave."""
        connection = self._prompting.connection
        ended = sorted(self._ended.pop(group.group_id), key=lambda each: each[0].sample)
        jobs, episodes, _ = zip(*ended, strict=True)
        connection.record.add(connection.cell, jobs[0], episodes, group.model_version)
        # trl lists a group in the order that it ended, so its tokens tell which episode is which.
        quitters = {id(written) for _, episode, written in ended if connection.has_quit(episode)}
        rows = zip(group.rewards, group.completions_ids, group.rollout_rewards, strict=True)
        totals = [total if written or own is not None else None for total, written, own in rows]
        fair = fair_rewards(totals, [id(each) in quitters for each in group.completions_ids])
        group.rewards[:] = [math.nan if each is None else each for each in fair]
        return super().compute_advantages(group)


class _Sampler:
    def __init__(self, loop: AsyncRolloutLoop) -> None:
        self._loop = loop
        self._size: float | None = None
        self._asking = asyncio.Lock()

    async def context_size(self) -> float:
        async with self._asking:
            if self._size is None:
                self._size = await shim.served_context_size(self._loop)
                shim.fit_turns(self._loop, self._size)
        return self._size

    async def generate(
        self, prompt: list[int], room: float, episode: Episode, stop_ids: Sequence[int]
    ) -> Turn:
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
