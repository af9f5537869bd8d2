"""Plays episodes for `AsyncGRPOTrainer`, in its rollout process."""

import asyncio
import dataclasses
import itertools
import math
from collections import defaultdict
from contextlib import AsyncExitStack
from typing import Any, ClassVar

from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, Rollout, TurnRecord

from rollout_transports.errors import UsageError

from ...agents.chat import Messages, completion_messages
from ...agents.chat_tokens import ChatTokenizer
from ...agents.token_model import SampleRequest
from ...episodes.episode import Episode, Turn
from ...episodes.rules import is_left_out, lower_quit_rewards, training_reward
from ..connection import Connection, PromptJob
from ..player import Player
from . import shim
from .rollout_func import Rollouts

_RECORD = "record"


class RolloutLoop(AsyncRolloutLoop):
    """The `loop_cls` of `AsyncGRPOTrainer`. Subclass it at module level, and set its `env`."""

    env: ClassVar[Rollouts]
    eos_token_ids: list[int]

    async def setup(self) -> None:
        """Open the pools. Raises `UsageError` if `env` is missing or does not suit the loop."""
        env = getattr(self, "env", None)
        if not isinstance(env, Rollouts):
            raise UsageError(f"{type(self).__name__} names no env; give it `env = Rollouts(...)`")
        if self.tools:
            raise UsageError("a RolloutLoop plays whole episodes; drop the trainer's `tools`")
        if env.settings.model.structured:
            raise UsageError(
                "trl's async trainer takes no schema for replies; leave out structured"
            )
        if env.generate is not shim.generate or env.max_wait is not None:
            raise UsageError(
                "generate and max_wait are for GRPOTrainer's batches; leave them out, and to "
                "generate differently, override generate_one_turn"
            )
        tokenizer = ChatTokenizer(self.tokenizer, self.eos_token_ids, self.chat_template_kwargs)
        self.eos_token_ids = tokenizer.stop_ids
        self._connection = connection = Connection(env.settings)
        connection.note_reward_functions(bool(self.reward_funcs))
        self._player = Player(connection, tokenizer)
        self._sampler = _LoopSampler(self, env.settings.model.max_tokens or math.inf)
        self._ended = defaultdict[int, list[tuple[PromptJob, Episode, list[int]]]](list)
        self._started = itertools.count()
        self._rows = shim.watch_rows(self)
        self._opened = AsyncExitStack()
        await self._opened.enter_async_context(connection.opened())

    async def close(self) -> None:
        """Free every session."""
        await self._opened.aclose()

    async def generate_one(self, prompt: Messages, tools: list[Any], group_id: int = 0) -> Rollout:
        """Play one episode of the prompt's task. One that failed comes back empty and unscored."""
        connection, size = self._connection, self.config.num_generations
        sample = next(self._started) % size  # trl starts a group's members one after another
        row = self._rows.pop(group_id, {}) if sample == size - 1 else self._rows.get(group_id, {})
        key = self.config.seed, group_id
        job = connection.job(
            prompt, row, group=group_id, sample=sample, group_size=size, seed_key=key
        )
        connection.set_version(self.model_version)
        episode = await self._player.play(job, self._sampler)
        shim.push_metrics(self, connection.metrics(suffix="_count"))
        turns = [] if is_left_out(episode) else list(map(_record, episode.turns))
        written = [token for turn in turns for token in turn.output_ids]
        self._ended[group_id].append((job, episode, written))
        messages = completion_messages(episode) if turns else [{"role": "assistant", "content": ""}]
        return Rollout(messages, written, turns, reward=training_reward(episode))

    def compute_advantages(self, group: Any) -> Any:
        """Leave out failed episodes and lower quitting ones, whatever the reward functions gave."""
        ended = sorted(self._ended.pop(group.group_id), key=lambda each: each[0].job.sample)
        jobs, episodes, _ = zip(*ended, strict=True)
        self._connection.store(jobs[0], episodes, group.model_version)
        # trl lists a group in the order that it ended, so its tokens tell which episode is which.
        quitters = {id(written) for job, episode, written in ended if job.env.has_quit(episode)}
        rows = zip(group.rewards, group.completions_ids, group.rollout_rewards, strict=True)
        totals = [total if written or own is not None else None for total, written, own in rows]
        fair = lower_quit_rewards(totals, [id(each) in quitters for each in group.completions_ids])
        group.rewards[:] = [math.nan if each is None else each for each in fair]
        return super().compute_advantages(group)


class _LoopSampler:
    """The `Sampler` that calls the loop's own `generate_one_turn`."""

    def __init__(self, loop: AsyncRolloutLoop, max_tokens: float) -> None:
        self._loop, self._max_tokens = loop, max_tokens
        self._size: float | None = None
        self._asking = asyncio.Lock()

    async def context_size(self) -> float:
        async with self._asking:
            if self._size is None:
                self._size = await shim.served_context_size(self._loop)
                shim.limit_async_turns(self._loop, self._size, self._max_tokens)
        return self._size

    async def generate(self, request: SampleRequest) -> Turn:
        version = self._loop.model_version
        record = await self._loop.generate_one_turn(request.prompt)
        return Turn(
            completion_ids=record.output_ids, policy_version=version, extra={_RECORD: record}
        )


def _record(turn: Turn) -> TurnRecord:
    """Return trl's record of a turn, cut to the tokens that the agent kept."""
    record: TurnRecord = turn.extra[_RECORD]
    kept = len(turn.completion_ids or ())
    cut = {
        name: value[:kept]
        for name, value in vars(record).items()
        if name.startswith("output_") and value is not None
    }
    return dataclasses.replace(record, **cut)
