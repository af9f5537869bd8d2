"""Gives verl's trainer an advantage for each token, and a mean score that forks do not bias.

verl's GRPO spreads one advantage over a row, and its other estimators see nothing of a row but its
rewards. So each row carries its own advantages, which replace verl's once it has computed those.
This is the only module that uses verl's private names.
"""

import importlib
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import cache, wraps
from typing import Any, TypedDict

import torch
from verl.utils.tensordict_utils import get_tensordict

from ...episodes.episode import Episode
from ...episodes.rules import training_rewards

FIELD = "rollout_credit"
"""The key of a row's `RowCredit` in its `extra_fields`."""
_EPSILON = 1e-6  # as in verl's GRPO
_queue = importlib.import_module("transfer_queue")


class RowCredit(TypedDict):
    """What one row knows of its group that verl cannot work out from the rewards."""

    advantages: Sequence[float]
    """One for each token of the response, not scaled."""
    deviation: float
    """The standard deviation of the group's rewards."""
    weight: float
    """The episode's weight in a mean. It is 0 in all its rows but one."""


def deviation_of(group: Sequence[Episode]) -> float:
    scored = [each for each in training_rewards(group) if each is not None]
    return statistics.stdev(scored) if len(scored) > 1 else 0.0


@cache
def install(trainer_class: Any) -> None:
    """Have a trainer's class use each row's `RowCredit`. Rows without one are left as they are."""
    trainer_class._compute_advantage = _with_step_advantages(trainer_class._compute_advantage)
    trainer_class._compute_metrics = _with_weighted_means(trainer_class._compute_metrics)


def _with_step_advantages(compute: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(compute)
    def compute_advantage(trainer: Any, batch: Any, metrics: dict[str, Any]) -> Any:
        batch = compute(trainer, batch, metrics)
        scales = trainer.config.algorithm.get("norm_adv_by_std_in_grpo", True)
        rows = []
        for credit, _, theirs, mask in _rows(batch, "advantages", "response_mask"):
            if credit is None:
                rows.append(theirs)
            else:  # verl's rollout correction may have masked more tokens
                own = torch.tensor(credit["advantages"], dtype=theirs.dtype) * mask
                rows.append(own / (credit["deviation"] + _EPSILON) if scales else own)
        nested = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        fields = get_tensordict({"advantages": nested, "returns": nested})
        return _queue.kv_batch_put(keys=batch.keys, partition_id=batch.partition_id, fields=fields)

    return compute_advantage


def _with_weighted_means(compute: Callable[..., None]) -> Callable[..., None]:
    @wraps(compute)
    def compute_metrics(
        trainer: Any, batch: Any, metrics: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        compute(trainer, batch, metrics, *args, **kwargs)
        rows = list(_rows(batch, "rm_scores"))
        if any(credit for credit, _, _ in rows):
            scores = [float(rewards.sum()) for _, _, rewards in rows]
            weights = [it["weight"] if it else float(not is_padding) for it, is_padding, _ in rows]
            mean = statistics.fmean(scores, weights) if any(weights) else math.nan
            metrics["critic/score/mean"] = metrics["critic/rewards/mean"] = mean

    return compute_metrics


def _rows(batch: Any, *fields: str) -> Iterator[tuple[Any, ...]]:
    """Yield each row's `RowCredit` or `None`, whether it is padding, and these of its fields."""
    names = ["extra_fields", *fields]
    data = _queue.kv_batch_get(
        keys=batch.keys, partition_id=batch.partition_id, select_fields=names
    )
    for tag, extra, *values in zip(batch.tags, *(list(data[name]) for name in names), strict=True):
        is_padding = tag.get("is_padding", False)  # such a row has a copy of another's extra fields
        credit = None if is_padding else getattr(extra, "data", extra).get(FIELD)
        yield credit, is_padding, *values
