"""What both of `GRPOTrainer`'s hooks do before and after a batch, on every rank."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar
from uuid import uuid4

from accelerate.utils import gather_object
from transformers import TrainerCallback

from rollout_transports.errors import UsageError

from ...collection.record import rows_of
from ...episodes.episode import Episode
from ...episodes.rules import is_left_out, lower_quit_rewards
from ...store.format import Cell, Row
from ..bridge import Bridge
from ..connection import PromptJob, TrainerEnv
from ..prompts import Prompt
from . import shim

T = TypeVar("T")


class Batches(TrainerCallback):
    """Numbers, seeds and records the batches of one trainer, and adjusts their rewards."""

    def __init__(self, bridge: Bridge, trainer: Any) -> None:
        shim.check_ranks(trainer)
        self.bridge, self.trainer = bridge, trainer
        self._stage: tuple[bool, int] | None = None  # whether it is training, and at which step
        self._batch_number = 0  # of this batch within its stage
        self._is_callback = False

    def on_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """End the stage, so that another evaluation at this step gives its tasks the same seeds."""
        self._stage = None

    on_predict = on_evaluate

    @property
    def _group_size(self) -> int:
        trainer = self.trainer
        return int(
            trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        )

    def begin(self, rows: int) -> None:
        """Start a batch, of which this rank has so many rows."""
        if not self._is_callback:  # a trainer makes its envs before it has callbacks
            self._is_callback = True
            self.trainer.add_callback(self)
        stage = (self.trainer.model.training, self.trainer.state.global_step)
        self._batch_number = self._batch_number + 1 if stage == self._stage else 0
        self._stage, self._rows, self._batch_id = stage, rows, uuid4().hex

    def job(
        self,
        index: int,
        prompt: Prompt,
        row: Mapping[str, Any],
        task: Mapping[str, Any] | None = None,
    ) -> PromptJob:
        """Return the job for one of this rank's rows. A group may span two ranks."""
        trainer, size, is_training = self.trainer, self._group_size, self.trainer.model.training
        group, sample = divmod(trainer.accelerator.process_index * self._rows + index, size)
        step = trainer.state.global_step if is_training else "eval"  # all evaluations are alike
        job = self.bridge.connect().job(
            prompt,
            row,
            task=task,
            group=group,
            sample=sample,
            group_size=size,
            seed_key=(trainer.args.seed, step, self._batch_number, group),
            batch_id=self._batch_id,
            deal=self._groups_before() + group,
            is_evaluation=not is_training,
        )
        compares = {
            "tree": is_training and job.env.rules.tree,
            "credit": is_training and job.env.credits_steps,
            "group_score": job.env.is_scored_in_group(job.job),
            "same_start": job.job.start_group,
        }
        if self._rows % size and (option := next(filter(compares.get, compares), None)):
            raise UsageError(
                f"{option} needs whole groups on each rank, and a rank has {self._rows} rows for "
                f"groups of {size}; make its batch a multiple of num_generations"
            )
        return job

    def end(self, jobs: Sequence[PromptJob], episodes: Sequence[Episode]) -> None:
        """Record, count and log the batch. Raises `TooManyFailures` if training should stop."""
        connection = self.bridge.connect()
        if connection.record.directory is not None:
            self._record(jobs, episodes)
        for job, episode in zip(jobs, episodes, strict=True):
            job.env.count(job.job, episode)
        shim.log_metrics(self.trainer, connection.metrics())

    def adjust_rewards(self, rewards: Any, episodes: Sequence[Episode | None]) -> Any:
        """Return all ranks' rewards, with failed episodes left out and quitting ones lowered.

        `episodes` are this rank's, with `None` for the rows of another `environment_factory`.
        """
        envs = self.bridge.connect().envs
        for episode in filter(None, episodes):
            envs[episode.env or ""].note_ending(episode)
        for env in envs.values():
            seen = gather_object([(env.steps_cost, env.ends_episodes)])
            env.steps_cost, env.ends_episodes = map(any, zip(*seen, strict=True))
        # trl leaves a row out of its group's baseline only if no reward function scores it.
        rewards[gather_object([bool(each and is_left_out(each)) for each in episodes])] = math.nan
        quits = gather_object([bool(it and envs[it.env or ""].has_quit(it)) for it in episodes])
        table, size = rewards.tolist(), self._group_size
        for start in range(0, len(table), size):
            rows = [at for at in range(start, start + size) if not all(map(math.isnan, table[at]))]
            for column, weight in enumerate(self.trainer.reward_weights.tolist()):
                _lower_quitters([table[r] for r in rows], column, weight, [quits[r] for r in rows])
        return rewards.new_tensor(table)

    def _groups_before(self) -> int:
        """Count the groups of earlier batches. Every rank agrees, and so does a resumed trainer."""
        trainer, args = self.trainer, self.trainer.args
        batches, rows = self._batch_number, args.per_device_eval_batch_size * args.world_size
        if trainer.model.training:
            passes = trainer.state.global_step * args.gradient_accumulation_steps
            batches += math.ceil(passes / (args.steps_per_generation * args.num_iterations))
            rows = args.generation_batch_size
        return int(batches * rows // self._group_size)

    def _record(self, jobs: Sequence[PromptJob], episodes: Sequence[Episode]) -> None:
        """Send the episodes to the first rank, which stores them for all."""
        connection, step = self.bridge.connect(), self.trainer.state.global_step
        cells = {name: self._cell(env) for name, env in connection.envs.items()}
        own = [
            (job.env.name, row)
            for job, episode in zip(jobs, episodes, strict=True)
            for row in rows_of(cells[job.env.name], job.job, [episode], step)
        ]
        groups = defaultdict[tuple[str, int], list[Row]](list)
        for name, row in gather_object(own):
            groups[name, row.task_index].append(row)
        if self.trainer.accelerator.is_main_process:
            for cell in cells.values():
                connection.record.note_version(cell, step)
            for (name, _), rows in groups.items():
                if connection.record.draw_whether_kept():
                    connection.record.add_rows(cells[name], rows)

    def _cell(self, env: TrainerEnv) -> Cell:
        """Return the env's cell in the record. Evaluations have one of their own."""
        if self.trainer.model.training:
            return env.cell
        names = {"id": f"{env.name} evaluation".strip(), "env": f"{env.cell.env} (evaluation)"}
        return env.cell.model_copy(update={**names, "policy": "evaluation"})


def groups_of(jobs: Sequence[PromptJob], values: Sequence[T]) -> list[list[T]]:
    """Divide the values, of which each job has one, among the jobs' groups."""
    pairs = itertools.groupby(zip(jobs, values, strict=True), lambda pair: pair[0].job.task_index)
    return [[value for _, value in group] for _, group in pairs]


def _lower_quitters(rows: list[list[float]], column: int, weight: float, quits: list[bool]) -> None:
    """Lower one reward function's values for a group's quitters. trl counts a missing one as 0."""
    if all(math.isnan(row[column]) for row in rows):
        return
    sign = math.copysign(1, weight)
    own = [0 if math.isnan(row[column]) else sign * row[column] for row in rows]
    for row, quit, before, after in zip(
        rows, quits, own, lower_quit_rewards(own, quits), strict=True
    ):
        if quit or after != before:
            row[column] = sign * (after or 0)
