"""Plays episodes for `AsyncGRPOTrainer`, in its rollout process."""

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

from ...agents.chat import Messages, completion_messages
from ...agents.chat_tokens import ChatTokenizer
from ...agents.token_model import SampleRequest
from ...agents.training_rows import turns_by_row
from ...agents.turn import mark_stale
from ...episodes.episode import Episode, Turn
from ...episodes.rules import is_left_out, lower_quit_rewards, training_reward
from ..connection import Connection, PromptJob
from ..player import Player
from . import shim
from .rollout_func import Rollouts

_Ended = tuple[PromptJob, Episode, Rollout]

_RECORD = "record"
_STALE = (
    "stale_turns: a group took so many updates that trl would drop it, so only its recent turns "
    "are trained on; episodes/trained_share is their share of the model's tokens. To train on "
    "more, raise max_staleness"
)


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
        self._ended = defaultdict[int, list[_Ended]](list)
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
        turns = _records(episode)
        written = [token for turn in turns for token in turn.output_ids]
        messages = completion_messages(episode) if turns else [{"role": "assistant", "content": ""}]
        rollout = Rollout(messages, written, turns, reward=training_reward(episode))
        self._ended[group_id].append((job, episode, rollout))
        return rollout

    def compute_advantages(self, group: Any) -> Any:
        """Leave out failed episodes and lower quitting ones, whatever the reward functions gave."""
        ended = sorted(self._ended.pop(group.group_id), key=lambda each: each[0].job.sample)
        jobs, episodes, _ = zip(*ended, strict=True)
        first_version = group.model_version
        self._mask_stale_turns(group, ended)
        self._connection.store(jobs[0], episodes, first_version)
        # trl lists a group in the order that it ended, so its tokens tell which episode is which.
        quitters = {
            id(it.completion_ids) for job, episode, it in ended if job.env.has_quit(episode)
        }
        rows = zip(group.rewards, group.completions_ids, group.rollout_rewards, strict=True)
        totals = [total if written or own is not None else None for total, written, own in rows]
        fair = lower_quit_rewards(totals, [id(each) in quitters for each in group.completions_ids])
        group.rewards[:] = [math.nan if each is None else each for each in fair]
        return super().compute_advantages(group)

    def _mask_stale_turns(self, group: Any, ended: Sequence[_Ended]) -> None:
        """Keep a long group in training. trl dates a group by its start, and drops an old one."""
        now, most = self.model_version, self.config.max_staleness
        if is_stale := now - group.model_version > most:
            self._connection.warn_once(_STALE)
            # The weights may be updated once more before the trainer takes the group.
            group.model_version = now - max(most - 1, 0)
        places = {id(written): at for at, written in enumerate(group.completions_ids)}
        for job, episode, rollout in ended:
            if not (written := rollout.completion_ids):
                continue
            rows = group.completions_sequences[places[id(written)]]
            if is_stale:
                mark_stale(episode, group.model_version)
                rows[:] = shim.sequences_of(dataclasses.replace(rollout, turns=_records(episode)))
            trained = sum(int(sum(row.completion_mask)) for row in rows)
            job.env.meter.average("episodes/trained_share", trained / len(written))
        shim.push_metrics(self, self._connection.metrics(suffix="_count"))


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


def _records(episode: Episode) -> list[TurnRecord]:
    """Return the turns to train on, row after row, since trl joins only neighbours into a row."""
    rows = [] if is_left_out(episode) else turns_by_row(episode)
    return [_record(turn) for row in rows for turn in row]


def _record(turn: Turn) -> TurnRecord:
    """Return trl's record of a turn, cut to the tokens that the agent kept."""
    record: TurnRecord = turn.extra[_RECORD]
    kept = len(turn.completion_ids or ())
    cut = {
        name: value[:kept]
        for name, value in vars(record).items()
        if name.startswith("output_") and value is not None
    }
    if turn.stale:
        cut["output_mask"] = [0] * kept
    return dataclasses.replace(record, **cut)
