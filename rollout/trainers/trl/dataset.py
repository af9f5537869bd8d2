"""The dataset that both of `GRPOTrainer`'s hooks make."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..prompts import prompts_for


def dataset(tasks: Iterable[Mapping[str, Any]], *, prompt: str = "", system: str = "") -> Any:
    """A `train_dataset` with one row per task. `prompt` comes before the env's own text.

    `system` is a system message. Raises `UsageError` if there is no task, or one is not JSON.
    """
    from datasets import Dataset

    return Dataset.from_list([{"prompt": each} for each in prompts_for(tasks, prompt, system)])
