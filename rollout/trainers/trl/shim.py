"""Everything that relies on trl's private parts, which change from one release to the next."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from typing import Any

_SUPPORTED = ["1", "20"]


def check_version() -> None:
    if (found := version("trl")).split(".")[:2] != _SUPPORTED:
        wanted = ".".join(_SUPPORTED)
        raise ImportError(
            f"rollout.trainers.trl works with trl {wanted}, and {found} is installed; "
            f"pip install 'trl=={wanted}.*'"
        )


def generate(
    prompts: list[list[int]], trainer: Any
) -> tuple[list[list[int]], list[list[float]] | None]:
    """One completion per prompt, by whichever engine the trainer is set up with."""
    completions, logprobs, _ = trainer._generate_single_turn(prompts, None, {}, num_generations=1)
    return completions, logprobs


def log_metrics(trainer: Any, metrics: Mapping[str, float]) -> None:
    for name, value in metrics.items():
        trainer._log_metric(name, value)


def push_metrics(loop: Any, metrics: Mapping[str, float]) -> None:
    loop._push_metrics(metrics)


def unscore(trainer: Any, failed: Callable[[list[dict[str, Any]]], Sequence[bool]]) -> None:
    """Blank every reward function's value for the rows of a batch that `failed(rows)` flags.

    trl leaves a row out of its group's baseline only if all the functions decline to score it.
    """
    import torch

    calculate = trainer._calculate_rewards

    def calculate_rewards(rows: list[dict[str, Any]], *args: Any, **kwargs: Any) -> Any:
        rewards = calculate(rows, *args, **kwargs)  # a row for each episode of every rank
        flags = torch.tensor(failed(rows), dtype=torch.int, device=rewards.device)
        rewards[trainer.accelerator.gather(flags).bool()] = torch.nan
        return rewards

    trainer._calculate_rewards = calculate_rewards


def before_each_batch(trainer: Any, note: Callable[[list[dict[str, Any]]], None]) -> None:
    """Show `note` all the rows of a batch, which trl resets one at a time."""
    play = trainer._generate_and_score_completions

    def generate_and_score(rows: list[dict[str, Any]]) -> Any:
        note(rows)
        return play(rows)

    trainer._generate_and_score_completions = generate_and_score


def calling_trainer() -> Any:
    """The `GRPOTrainer` that is calling an `environment_factory`, which trl does not tell it."""
    from trl import GRPOTrainer

    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), GRPOTrainer):
        frame = frame.f_back
    return frame and frame.f_locals["self"]
