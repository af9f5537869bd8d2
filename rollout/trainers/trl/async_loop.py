"""Plays episodes for `AsyncGRPOTrainer`, in its rollout process."""

import asyncio
import dataclasses
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack
from typing import Any, ClassVar, NamedTuple

from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, Rollout, TurnRecord

from rollout_transports.errors import UsageError

from ...agents.chat import Messages, completion_messages
from ...agents.chat_tokens import ChatTokenizer
from ...agents.token_model import SampleRequest
from ...agents.training_rows import advantage_of, turns_by_row
from ...agents.turn import mark_stale
from ...episodes.episode import Episode, Turn, shared_steps
from ...episodes.rules import is_left_out, lower_quit_rewards, training_reward
from ..connection import Connection, PromptJob
from ..player import Player
from . import shim
from .batch_scores import refuse_infinite
from .rollout_func import Rollouts

_RECORD = "record"
_STALE = (
    "stale_turns: a group took so many updates that trl would drop it, so only its recent turns "
    "are trained on; episodes/trained_share is their share of the model's tokens. To train on "
    "more, raise max_staleness"
)


class _Ended(NamedTuple):
    """A member of a group that has been played."""

    job: PromptJob
    episode: Episode
    rollout: Rollout
    turns: list[Turn]
    """Row after row, since trl joins only neighbours into a row."""

    def sequences(self, turns: Iterable[Turn]) -> list[Any]:
        """Return the rows in which trl trains on just these turns."""
        records = list(map(_record, turns))
        return shim.sequences_of(dataclasses.replace(self.rollout, turns=records))

    def turns_from(self, step: int) -> list[Turn]:
        return [each for each in self.turns if each.step >= step]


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
        self._advantages: list[float] = []  # of the sequences of the group that is being scored
        shim.around_scoring(self, self._before_rewards, self._set_advantages)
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
        turns = [] if is_left_out(episode) else [*itertools.chain(*turns_by_row(episode))]
        records = list(map(_record, turns))
        written = [token for each in records for token in each.output_ids]
        messages = completion_messages(episode) if turns else [{"role": "assistant", "content": ""}]
        rollout = Rollout(messages, written, records, reward=training_reward(episode))
        (group := self._ended[group_id]).append(member := _Ended(job, episode, rollout, turns))
        generated = _count_tokens(member.turns_from(shared_steps(episode)))
        shim.discount_tokens(self, len(written) - generated)
        # The others cannot wait for this, since trl may start one only when another has returned.
        if len(group) == size:
            group.sort(key=lambda each: each.episode.sample)
            await job.env.score_and_count([e.job.job for e in group], [e.episode for e in group])
        return rollout

    def compute_advantages(self, group: Any) -> Any:
        """Leave out failed episodes and lower quitting ones, whatever the reward functions gave.

        Under `tree` or `credit`, the steps' advantages then replace those that this returns.
        """
        members, by_sample = self._in_order(group), self._ended.pop(group.group_id)
        job, episodes = by_sample[0].job, [each.episode for each in members]
        rows = zip(group.rewards.tolist(), episodes, strict=True)
        totals = [None if is_left_out(each) or math.isnan(total) else total for total, each in rows]
        fair = lower_quit_rewards(totals, list(map(job.env.has_quit, episodes)))
        group.rewards[:] = [math.nan if each is None else each for each in fair]
        first_version, scale = group.model_version, 1e-8  # as in trl's `compute_advantages`
        if job.env.credits_steps:
            refuse_infinite(scores := [each for each in fair if each is not None])
            job.env.give_credit_for(episodes, fair)
            scale += statistics.pstdev(scores or [0.0])
        self._make_rows(group, members, scale)
        self._connection.store(job, [each.episode for each in by_sample], first_version)
        shim.push_metrics(self, self._connection.metrics(suffix="_count"))
        return super().compute_advantages(group)

    def _make_rows(self, group: Any, members: Sequence[_Ended], scale: float) -> None:
        """Mask what must not be trained on, and make a row for each advantage, as trl needs."""
        is_stale = self._mask_stale_turns(group, [each.episode for each in members])
        self._advantages = []
        for rows, member in zip(group.completions_sequences, members, strict=True):
            env, episode = member.job.env, member.episode
            turns = [] if is_left_out(episode) else member.turns_from(episode.trained_from)
            if env.credits_steps:
                rows.clear()
                for advantage, alike in _by_advantage(turns, episode).items():
                    rows += (made := member.sequences(alike))
                    self._advantages += [advantage / scale] * len(made)
            elif is_stale or not turns:
                rows[:] = member.sequences(turns)
            if written := _count_tokens(turns):
                trained = sum(int(sum(row.completion_mask)) for row in rows)
                env.meter.average("episodes/trained_share", trained / written)

    def _in_order(self, group: Any) -> list[_Ended]:
        """Return the members in trl's order, which is that of their ends. Their tokens tell it."""
        members = {id(each.rollout.completion_ids): each for each in self._ended[group.group_id]}
        return [members[id(each)] for each in group.completions_ids]

    def _before_rewards(self, group: Any) -> list[float]:
        """Give trl the group's scores, which come after its members, and return their weights."""
        members = self._in_order(group)
        if members[0].job.env.scores_groups:
            group.rollout_rewards[:] = [training_reward(each.episode) for each in members]
        return [each.episode.weight for each in members]

    def _set_advantages(self, samples: Sequence[Any]) -> None:
        if samples and self._advantages:
            for sample, advantage in zip(samples, self._advantages, strict=True):
                sample.advantage = advantage

    def _mask_stale_turns(self, group: Any, episodes: Sequence[Episode]) -> bool:
        """Keep a long group in training. trl dates a group by its start, and drops an old one."""
        now, most = self.model_version, self.config.max_staleness
        if now - group.model_version <= most:
            return False
        self._connection.warn_once(_STALE)
        # The weights may be updated once more before the trainer takes the group.
        group.model_version = now - max(most - 1, 0)
        for episode in episodes:
            mark_stale(episode, group.model_version)
        return True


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
            completion_ids=record.output_ids,
            logprobs=list(record.output_log_probs) or None,
            policy_version=version,
            extra={_RECORD: record},
        )


def _by_advantage(turns: Iterable[Turn], episode: Episode) -> dict[float, list[Turn]]:
    found = defaultdict[float, list[Turn]](list)
    for turn in turns:
        if (advantage := advantage_of(turn, episode)) is not None:
            found[advantage].append(turn)
    return found


def _count_tokens(turns: Iterable[Turn]) -> int:
    return sum(len(each.completion_ids or ()) for each in turns)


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
