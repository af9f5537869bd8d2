"""Plays a whole batch of episodes at once, as `GRPOTrainer`'s `rollout_func`."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from accelerate.utils import gather_object

from rollout_transports.errors import UsageError

from ...agents.builder import AgentBuilder
from ...agents.chat import completion_messages
from ...agents.chat_tokens import ChatTokenizer
from ...agents.training_rows import TokenRecord, flatten, training_rows, turns_by_row
from ...collection.mix import Mix
from ...episodes.credit import give_credit
from ...episodes.episode import Episode
from ...episodes.rules import is_left_out, training_reward
from ...models.completion import STOP_SEQUENCE
from ...options import accepts
from ...pool.targets import Targets
from ..bridge import OPTIONS, UNSUPPORTED, Bridge, DatasetMethod
from ..connection import PromptJob
from ..player import Player
from ..prompts import Prompt, dataset
from . import shim
from .batch_sampler import BatchSampler, Generate
from .batch_scores import BatchScores
from .batches import Batches, groups_of

_SEVERAL_ROWS = (
    "several_rows: an episode has several rows and GRPOTrainer takes one, so one is drawn at "
    "random and weighted for the rest, which adds noise; episodes/trained_share is the share of "
    "the model's tokens that is used. RolloutLoop, verl and Tinker train on every row"
)


class Rollouts(Bridge):
    """An env for `GRPOTrainer`. Pass it as `rollout_func`, and its `reward` in `reward_funcs`.

    It pickles, and connects when it is first used. Leave its `with` block or call `close`.

    Args:
        endpoints: As for `Pool`, or a `Mix` of pools that need not be open.
        task: Maps a prompt to reset arguments, for a dataset that `dataset` did not make.
        generate: `generate(prompts, trainer)` replaces the trainer's generation. It returns the
            completions' ids and their logprobs, or `None` for those.
        max_wait: Seconds that ready episodes wait for slow ones. By default, as long as the last
            generation took.
        **options: `size`, as for `Pool`; `tree`, `credit`, `group_score`, `out` and `keep`, as for
            `collect`; the options of the env and of play; and a `ModelPolicy`'s options for the
            prompt, the action and the limits on tokens. With `harness` (a function,
            `"MODULE:FUNCTION"` or a `Harness`) or `harness_command`, an agent of your own plays.
            `history` and `thinking` need a `RolloutLoop`, which takes neither `generate` nor
            `max_wait`.

    Raises:
        UsageError: An argument is bad, or the trainer's settings would bias the gradient.
    """

    _unsupported = UNSUPPORTED | {
        "images": "trl takes no images from a rollout_func or an async loop; use ToolEnvs"
    }

    @accepts(*OPTIONS, without=_unsupported)
    def __init__(
        self,
        endpoints: Targets | Mix,
        *,
        generate: Generate = shim.generate,
        max_wait: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(endpoints, **options)
        self.generate, self.max_wait = generate, max_wait

    dataset = DatasetMethod(dataset)

    def __call__(self, prompts: Sequence[Prompt], trainer: Any) -> dict[str, Any]:
        if self._trainer_state is None or self._trainer_state.trainer is not trainer:
            self._trainer_state = _TextBatches(self, trainer)
        batches: _TextBatches = self._trainer_state
        player = batches.player()
        batches.begin(len(prompts))
        rows = zip(prompts, shim.dataset_rows(prompts), strict=True)
        jobs = [batches.job(index, prompt, row) for index, (prompt, row) in enumerate(rows)]
        if self.settings.model.structured:
            builder = player.connection.thread.run(player.builder_for, jobs[0])
            assert isinstance(builder, AgentBuilder)
            shim.set_schema(trainer, builder.actions.schema)
        with shim.engine_awake(trainer):
            episodes = BatchSampler(player, trainer, self.generate, self.max_wait).play(jobs)
        return batches.columns(jobs, episodes) | {"episode": episodes}

    @staticmethod
    def reward(episode: Sequence[Episode], **kwargs: Any) -> list[float | None]:
        """Return the env's reward for each row. Any reward function can take `episode` too."""
        return list(map(training_reward, episode))


class _TextBatches(Batches):
    """Checks and sets up a `GRPOTrainer` for `Rollouts`, and keeps the player for it."""

    def __init__(self, rollouts: Rollouts, trainer: Any) -> None:
        super().__init__(rollouts, trainer)
        options = rollouts.settings.model
        if trainer.tools:
            raise UsageError("Rollouts plays whole episodes; drop `tools`, or use ToolEnvs instead")
        if options.history is not None or options.thinking == "strip":
            raise UsageError(
                "history and thinking='strip' give an episode several rows, and GRPOTrainer takes "
                "one; leave them out, or use a RolloutLoop"
            )
        if options.structured and len(rollouts.settings.envs) > 1:
            raise UsageError(
                "GRPOTrainer generates a batch under one schema, and each env of a Mix has its "
                "own; leave out structured"
            )
        shim.check_sampling(trainer, structured=options.structured)
        if has_credit := rollouts.settings.bridge.credits_steps:
            shim.check_loss_by_token(trainer)
        self._tokenizer = ChatTokenizer(
            trainer.processing_class, trainer.eos_token_ids, trainer.chat_template_kwargs
        )
        shim.limit_turns(trainer, self._tokenizer.stop_ids, options.max_tokens)
        shim.around_rewards(trainer, lambda *_: None, self._after_rewards)
        if rollouts.settings.harness:
            shim.weigh_rows(trainer)
        self._advantages = shim.TokenAdvantages(trainer) if has_credit else None
        self._uncredited: Sequence[PromptJob] = ()  # the batch, while it waits for its rewards
        self._player: Player | None = None

    def player(self) -> Player:
        """Return the player for the bridge's connection, which is a new one after a `close`."""
        connection, trainer = self.bridge.connect(), self.trainer
        if self._player is None or self._player.connection is not connection:
            connection.note_reward_functions(trainer.reward_funcs != [Rollouts.reward])
            self._player = Player(connection, self._tokenizer, trainer.max_completion_length)
        return self._player

    def columns(self, jobs: Sequence[PromptJob], episodes: Sequence[Episode]) -> dict[str, Any]:
        """Return what trl expects of a batch that has been played, and end the batch.

        With credit for each step it ends later, once the trainer's reward functions have run.
        """
        has_credit = self._advantages is not None and self.trainer.model.training
        if has_credit and self.bridge.settings.bridge.tree:
            for group in groups_of(jobs, episodes):
                give_credit(group)  # for now only to mask shared turns, for trl's counts of tokens
        records, weights = zip(*map(self._row, jobs, episodes), strict=True)
        columns = _columns(records, self.trainer.eos_token_ids[0])
        if self.bridge.settings.harness:
            # For `shim.weigh_rows`. They are always floats, since all ranks must gather one type.
            masks = zip(columns["env_mask"], weights, strict=True)
            columns["env_mask"] = [[each * weight for each in mask] for mask, weight in masks]
            for job, weight in itertools.compress(zip(jobs, weights, strict=True), records):
                job.env.meter.average("episodes/trained_share", 1 / weight)
            if max(weights) > 1:
                self.bridge.connect().warn_once(_SEVERAL_ROWS)
        self._uncredited = jobs if has_credit else ()
        if not has_credit:
            self.end(jobs, episodes)
        return columns

    def _row(self, job: PromptJob, episode: Episode) -> tuple[TokenRecord | None, float]:
        """Return the episode's row, if it has any, with its weight.

        One of a harness's rows is drawn, the same at each call. Its chance is its share of the
        model's tokens, and its weight is the inverse. So the expected gradient is that of all.
        """
        if is_left_out(episode):
            return None, 1.0
        if not self.bridge.settings.harness:
            return flatten(episode), 1.0
        rows = training_rows(episode)
        if not any(sizes := [sum(row.mask) for row in rows]):
            return None, 1.0
        batch = self.trainer.args.seed, self._stage, self._batch_number
        draw = random.Random(repr((*batch, job.job.task_index, job.job.sample)))
        [(row, turns)] = draw.choices([*zip(rows, turns_by_row(episode), strict=True)], sizes)
        if STOP_SEQUENCE in turns[-1].extra:
            row = _with_masked_end(row, self.trainer.eos_token_ids[0])
        return row, sum(sizes) / sum(row.mask)

    def _after_rewards(self, rows: shim.Rows, logged: list[Any], rewards: Any) -> Any:
        episodes = [row["episode"] for row in rows]
        logged[:] = map(completion_messages, episodes)  # or trl logs the env's text as the model's
        rewards = self.adjust_rewards(rewards, episodes)
        jobs, self._uncredited = self._uncredited, ()
        if jobs:
            self._credit_steps(jobs, episodes, BatchScores(self.trainer, rewards.tolist()))
            self.end(jobs, episodes)
        return rewards

    def _credit_steps(
        self, jobs: Sequence[PromptJob], episodes: Sequence[Episode], batch: BatchScores
    ) -> None:
        """Set each step's advantage from the trainer's scores, and give the loss each token's."""
        assert self._advantages is not None
        first = self.trainer.accelerator.process_index * len(jobs)
        scores, scales = batch.scores[first:], batch.scales[first:]
        is_dropped = self._advantages.dropped_rows()
        for group in groups_of(jobs, range(len(jobs))):
            group.sort(key=is_dropped.__getitem__)  # a shared step is trained on in its first leaf
            env = jobs[group[0]].env
            env.give_credit_for([episodes[at] for at in group], [scores[at] for at in group])
        masks, advantages, means = [], [], []
        for at, (row, weight) in enumerate(map(self._row, jobs, episodes)):
            mask, own = (row.mask, row.advantages) if row and row.advantages else ([], [])
            masks.append([each * weight for each in mask])
            advantages.append([each / scales[at] for each in own])
            means.append(sum(advantages[-1]) / (sum(mask) or 1))
        self._advantages.set(masks, advantages)
        weights = gather_object([each.weight for each in episodes])
        self._advantages.log(batch.mean_rewards(weights), gather_object(means))


def _with_masked_end(row: TokenRecord, eos: int) -> TokenRecord:
    """Add an end token that is not trained on, since trl takes a row with none for truncated."""
    logprobs = None if row.logprobs is None else [*row.logprobs, 0.0]
    ids, mask = [*row.completion_ids, eos], [*row.mask, 0]
    return replace(row, completion_ids=ids, mask=mask, logprobs=logprobs)


def _columns(rows: Sequence[TokenRecord | None], eos: int) -> dict[str, Any]:
    """Return what trl expects of a batch. An episode with nothing to train on is a masked `eos`."""
    records = [record if record and record.completion_ids else None for record in rows]
    logprobs = [record.logprobs if record else [0.0] for record in records]
    return {
        "prompt_ids": [record.prompt_ids if record else [eos] for record in records],
        "completion_ids": [record.completion_ids if record else [eos] for record in records],
        "env_mask": [record.mask if record else [0] for record in records],
        "logprobs": None if None in logprobs else logprobs,
    }
