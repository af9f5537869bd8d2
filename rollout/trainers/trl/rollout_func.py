"""Plays a whole batch of episodes at once, as `GRPOTrainer`'s `rollout_func`."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rollout_transports.errors import UsageError

from ...agents.builder import AgentBuilder
from ...agents.chat import completion_messages
from ...agents.chat_tokens import ChatTokenizer
from ...agents.training_rows import TokenRecord, flatten, training_rows, turns_by_row
from ...collection.mix import Mix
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
from .batches import Batches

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
        **options: `size`, as for `Pool`; `out` and `keep`, as for `collect`; the options of the
            env and of play; and a `ModelPolicy`'s options for the prompt, the action and the
            limits on tokens. With `harness` (a function, `"MODULE:FUNCTION"` or a `Harness`) or
            `harness_command`, an agent of your own plays. `history` and `thinking` need a
            `RolloutLoop`, which takes neither `generate` nor `max_wait`.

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
        if self.settings.harness:
            records, weights = zip(*map(batches.draw_row, jobs, episodes), strict=True)
            columns = _columns(records, trainer.eos_token_ids[0])
            # For `shim.weigh_rows`. They are always floats, since all ranks must gather one type.
            masks = zip(columns["env_mask"], weights, strict=True)
            columns["env_mask"] = [[each * weight for each in mask] for mask, weight in masks]
        else:
            whole = [None if is_left_out(each) else flatten(each) for each in episodes]
            columns = _columns(whole, trainer.eos_token_ids[0])
        batches.end(jobs, episodes)
        return columns | {"episode": episodes}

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
        self._tokenizer = ChatTokenizer(
            trainer.processing_class, trainer.eos_token_ids, trainer.chat_template_kwargs
        )
        shim.limit_turns(trainer, self._tokenizer.stop_ids, options.max_tokens)
        shim.around_rewards(trainer, lambda *_: None, self._after_rewards)
        if rollouts.settings.harness:
            shim.weigh_rows(trainer)
        self._player: Player | None = None

    def player(self) -> Player:
        """Return the player for the bridge's connection, which is a new one after a `close`."""
        connection, trainer = self.bridge.connect(), self.trainer
        if self._player is None or self._player.connection is not connection:
            connection.note_reward_functions(trainer.reward_funcs != [Rollouts.reward])
            self._player = Player(connection, self._tokenizer, trainer.max_completion_length)
        return self._player

    def draw_row(self, job: PromptJob, episode: Episode) -> tuple[TokenRecord | None, float]:
        """Draw one of a harness's rows, if there is any, and return it with its weight.

        A row's chance is its share of the model's tokens, and its weight is the inverse. So the
        expected gradient is that of all the rows.
        """
        rows = [] if is_left_out(episode) else training_rows(episode)
        if not any(sizes := [sum(row.mask) for row in rows]):
            return None, 1.0
        batch = self.trainer.args.seed, self._stage, self._batch_number
        draw = random.Random(repr((*batch, job.job.task_index, job.job.sample)))
        [(row, turns)] = draw.choices([*zip(rows, turns_by_row(episode), strict=True)], sizes)
        if STOP_SEQUENCE in turns[-1].extra:
            row = _with_masked_end(row, self.trainer.eos_token_ids[0])
        job.env.meter.average("episodes/trained_share", share := sum(row.mask) / sum(sizes))
        if share < 1:
            self.bridge.connect().warn_once(_SEVERAL_ROWS)
        return row, 1 / share

    def _after_rewards(self, rows: shim.Rows, logged: list[Any], rewards: Any) -> Any:
        episodes = [row["episode"] for row in rows]
        logged[:] = map(completion_messages, episodes)  # or trl logs the env's text as the model's
        return self.adjust_rewards(rewards, episodes)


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
