"""What both of `GRPOTrainer`'s hooks do before and after a batch."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

from rollout_transports.errors import UsageError

from ...collection.record import rows_of
from ...episodes.episode import Episode, Job
from ...episodes.group import with_seed
from ...episodes.rules import fair_rewards, is_left_out
from ...pool.twins import Twins
from ...store.format import Row
from ..bridge import Hook, connected
from . import shim


class Batches(TrainerCallback):
    """Those of one trainer. They outlive a connection, since a closed hook connects again."""

    def __init__(self, hook: Hook, trainer: Any) -> None:
        shim.check_ranks(trainer)
        self.hook, self.trainer = hook, trainer
        self._stage: tuple[bool, int] | None = None
        self._number = 0
        self._watching = False

    def on_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """So that the next one gives its tasks the same seeds, even at the same step."""
        self._stage = None

    on_predict = on_evaluate

    @property
    def _group_size(self) -> int:
        trainer = self.trainer
        return int(
            trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        )

    def begin(self) -> None:
        if not self._watching:  # a trainer makes its envs before it has callbacks
            self._watching = True
            self.trainer.add_callback(self)
        stage = (self.trainer.model.training, self.trainer.state.global_step)
        self._number = self._number + 1 if stage == self._stage else 0
        self._stage = stage
        self._twins: dict[int, Twins] = {}

    def job(self, row: int, rows: int, task: Mapping[str, Any], prompt: object) -> Job:
        """Rows are numbered across ranks, because a group can span two."""
        trainer, size, rules = self.trainer, self._group_size, connected(self.hook).rules
        group, sample = divmod(trainer.accelerator.process_index * rows + row, size)
        step = trainer.state.global_step if trainer.model.training else "eval"  # always the same
        if rules.same_start and rows % size:
            raise UsageError(
                f"same_start needs whole groups on each rank, and a rank has {rows} rows for "
                f"groups of {size}; make its batch a multiple of num_generations"
            )
        twins = self._twins.setdefault(group, Twins(size)) if rules.same_start else None
        task = with_seed(task, trainer.args.seed, step, self._number, group, prompt)
        job, deal = rules.job(task, group, sample, twins), self._groups_before() + group
        return replace(job, deal=deal, is_evaluation=not trainer.model.training)

    def _groups_before(self) -> int:
        """Count those of earlier batches. Every rank agrees, and so does a resumed trainer."""
        trainer, args = self.trainer, self.trainer.args
        batches, rows = self._number, args.per_device_eval_batch_size * args.world_size
        if trainer.model.training:
            passes = trainer.state.global_step * args.gradient_accumulation_steps
            batches += math.ceil(passes / (args.steps_per_generation * args.num_iterations))
            rows = args.generation_batch_size
        return int(batches * rows // self._group_size)

    def end(self, jobs: Sequence[Job], episodes: Sequence[Episode]) -> None:
        connection = connected(self.hook)
        if connection.record.directory is not None:
            self._record(jobs, episodes)
        for job, episode in zip(jobs, episodes, strict=True):
            connection.count(job, episode)
        shim.log_metrics(self.trainer, connection.metrics())

    def settle(self, rewards: Any, episodes: Sequence[Episode | None]) -> Any:
        """Make every reward function's values fair. `episodes` has `None` for another env's rows.

        trl leaves a row out of its group's baseline only if all the functions decline to score it.
        """
        connection = connected(self.hook)
        seen = gather_object([(connection.steps_cost, connection.env_ends)])
        connection.steps_cost, connection.env_ends = map(any, zip(*seen, strict=True))
        rewards[gather_object([bool(each and is_left_out(each)) for each in episodes])] = math.nan
        quits = gather_object([bool(each and connection.has_quit(each)) for each in episodes])
        table, size = rewards.tolist(), self._group_size
        for start in range(0, len(table), size):
            rows = [at for at in range(start, start + size) if not all(map(math.isnan, table[at]))]
            for column, weight in enumerate(self.trainer.reward_weights.tolist()):
                _settle([table[at] for at in rows], column, weight, [quits[at] for at in rows])
        return rewards.new_tensor(table)

    def _record(self, jobs: Sequence[Job], episodes: Sequence[Episode]) -> None:
        """The first rank writes for all."""
        connection = connected(self.hook)
        trainer, cell, record = self.trainer, connection.cell, connection.record
        if not trainer.model.training:
            env = f"{cell.env} (evaluation)"
            cell = cell.model_copy(update={"id": "evaluation", "env": env, "policy": "evaluation"})
        step, groups = trainer.state.global_step, defaultdict[int, list[Row]](list)
        pairs = zip(jobs, episodes, strict=True)
        own = [row for job, each in pairs for row in rows_of(cell, job, [each], step)]
        for row in gather_object(own):
            groups[row.task_index].append(row)
        if trainer.accelerator.is_main_process:
            record.go_on_from(cell, step)
            for rows in groups.values():
                if record.keeps_one():
                    record.add_rows(cell, rows)


def _settle(rows: list[list[float]], column: int, weight: float, quits: list[bool]) -> None:
    """One function's values for one group. trl counts a missing one as 0."""
    if all(math.isnan(row[column]) for row in rows):
        return
    sign = math.copysign(1, weight)
    own = [0 if math.isnan(row[column]) else sign * row[column] for row in rows]
    for row, quit, before, after in zip(rows, quits, own, fair_rewards(own, quits), strict=True):
        if quit or after != before:
            row[column] = sign * (after or 0)
