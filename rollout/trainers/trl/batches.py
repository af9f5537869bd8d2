"""What both of `GRPOTrainer`'s hooks do before and after a batch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

from rollout_transports.errors import UsageError

from ...episodes.episode import Episode, Job
from ...episodes.group import with_seed
from ...episodes.rules import Rules
from ...pool.twins import Twins
from ...runs.format import Row
from ...training.record import rows_of
from ..hook import Connection
from . import shim


class Batches:
    def __init__(self, trainer: Any, rules: Rules) -> None:
        self.trainer = trainer
        self._rules = rules
        self._stage: tuple[bool, int] | None = None
        self._number = 0
        self._watching = False

    def start_over(self) -> None:
        self._stage = None

    def begin(self) -> None:
        if not self._watching:  # a trainer makes its envs before it has callbacks
            self._watching = True
            self.trainer.add_callback(_AfterEvaluation(self))
        stage = (self.trainer.model.training, self.trainer.state.global_step)
        self._number = self._number + 1 if stage == self._stage else 0
        self._stage = stage
        self._twins: dict[int, Twins] = {}

    def job(self, row: int, rows: int, task: Mapping[str, Any], prompt: object) -> Job:
        """Rows are numbered across ranks, because a group can span two."""
        trainer = self.trainer
        training = trainer.model.training
        size = trainer.num_generations if training else trainer.num_generations_eval
        group, sample = divmod(trainer.accelerator.process_index * rows + row, size)
        step = trainer.state.global_step if training else "eval"  # each evaluation is the same
        if self._rules.same_start and rows % size:
            raise UsageError(
                f"same_start needs whole groups on each rank, and a rank has {rows} rows for "
                f"groups of {size}; make its batch a multiple of num_generations"
            )
        twins = self._twins.setdefault(group, Twins(size)) if self._rules.same_start else None
        task = with_seed(task, trainer.args.seed, step, self._number, group, prompt)
        return self._rules.job(task, group, sample, twins)

    def end(self, jobs: Sequence[Job], episodes: Sequence[Episode], connection: Connection) -> None:
        if connection.record.directory is not None:
            self._record(jobs, episodes, connection)
        for job, episode in zip(jobs, episodes, strict=True):
            connection.count(job, episode)
        shim.log_metrics(self.trainer, connection.metrics())

    def _record(
        self, jobs: Sequence[Job], episodes: Sequence[Episode], connection: Connection
    ) -> None:
        """The first rank writes for all."""
        trainer, cell, record = self.trainer, connection.cell, connection.record
        if not trainer.model.training:
            held_out = {
                "id": "evaluation",
                "env": f"{cell.env} (evaluation)",
                "policy": "evaluation",
            }
            cell = cell.model_copy(update=held_out)
        step, groups = trainer.state.global_step, defaultdict[int, list[Row]](list)
        pairs = zip(jobs, episodes, strict=True)
        for row in gather_object(
            [r for job, each in pairs for r in rows_of(cell, job, [each], step)]
        ):
            groups[row.task_index].append(row)
        if trainer.accelerator.is_main_process:
            record.go_on_from(cell, step)
            for rows in groups.values():
                if record.keeps_one():
                    record.add_rows(cell, rows)


class _AfterEvaluation(TrainerCallback):
    """So that the next one gives its tasks the same seeds, even at the same step."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def on_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._batches.start_over()

    on_predict = on_evaluate
