"""What both of `GRPOTrainer`'s hooks do before and after a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

from rollout_transports.errors import UsageError

from ...episodes.episode import Episode, Job
from ...episodes.group import with_seed
from ...episodes.rules import Rules
from ...pool.twins import Twins
from . import shim
from .hook import Connection


class Batches:
    def __init__(self, trainer: Any, rules: Rules) -> None:
        self.trainer = trainer
        self._rules = rules
        self._stage: tuple[bool, int] | None = None
        self._number = 0

    def begin(self) -> None:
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

    def end(self, episodes: Sequence[Episode], connection: Connection) -> None:
        for episode in episodes:
            connection.observe(episode)
        shim.log_metrics(self.trainer, connection.metrics(episodes))
