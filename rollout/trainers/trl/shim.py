"""Everything that relies on trl's private parts, which change from one release to the next."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from typing import Any

from rollout_transports.errors import UsageError

Rows = list[dict[str, Any]]
Flags = Callable[[Rows], Sequence[bool]]

_SUPPORTED = ["1", "20"]


def check_version() -> None:
    if (found := version("trl")).split(".")[:2] != _SUPPORTED:
        wanted = ".".join(_SUPPORTED)
        raise ImportError(
            f"rollout.trainers.trl works with trl {wanted}, and {found} is installed; "
            f"pip install 'trl=={wanted}.*'"
        )


def check_sampling(trainer: Any) -> None:
    """trl drops the sampling mask of any `rollout_func`, yet its own guards count on having it."""
    if trainer.use_vllm and trainer.vllm_generation.return_sampling_mask:
        raise UsageError(
            "under vLLM, top_p, top_k and min_p would bias the gradient, because trl takes no "
            "sampling mask from a rollout_func; leave them unset in GRPOConfig, or use ToolEnvs"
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
    """trl would sum a user's `word_count` for its name, but it always averages a pair."""
    pairs = {name: (value, 1.0) for name, value in metrics.items() if name.startswith("metrics/")}
    loop._push_metrics({**metrics, **pairs})


def before_rewards(trainer: Any, prepare: Callable[[], None]) -> None:
    """trl calls an env's `get_reward` last, after the reward functions that may read that env."""
    calculate = trainer._calculate_rewards

    def calculate_rewards(*args: Any, **kwargs: Any) -> Any:
        prepare()
        return calculate(*args, **kwargs)

    trainer._calculate_rewards = calculate_rewards


def unscore(trainer: Any, failed: Flags) -> None:
    """Blank every reward function's value for the rows of a batch that `failed(rows)` flags.

    trl leaves a row out of its group's baseline only if all the functions decline to score it.
    """
    import torch

    calculate = trainer._calculate_rewards

    def calculate_rewards(rows: Rows, *args: Any, **kwargs: Any) -> Any:
        rewards = calculate(rows, *args, **kwargs)  # a row for each episode of every rank
        flags = torch.tensor(failed(rows), dtype=torch.int, device=rewards.device)
        rewards[trainer.accelerator.gather(flags).bool()] = torch.nan
        return rewards

    trainer._calculate_rewards = calculate_rewards


def around_tool_batches(trainer: Any, note: Callable[[Rows], None], failed: Flags) -> None:
    """Show `note` all the rows, which trl resets one at a time, and then mask the failed ones.

    Their advantage is 0 already, but a KL or entropy term would still train on their tokens, and
    the count that the loss is divided by would include them.
    """
    play = trainer._generate_and_score_completions

    def generate_and_score(rows: Rows) -> Any:
        note(rows)
        batch = play(rows)
        batch["tool_mask"][[row for row, flag in enumerate(failed(rows)) if flag]] = 0
        trained = (batch["completion_mask"] * batch["tool_mask"]).sum()
        batch["num_items_in_batch"] = trainer.accelerator.gather(trained).sum()
        return batch

    trainer._generate_and_score_completions = generate_and_score


def show_tools(trainer: Any, kind: type, schemas: Mapping[str, dict[str, Any]]) -> None:
    """Put these schemas in the prompt, for the methods of `kind` that have their names.

    trl would make them from type hints, which cannot hold nested models, bounds or defaults.
    """
    for tools in trainer._env_tools.values():
        for place, tool in enumerate(tools):
            if type(getattr(tool, "__self__", None)) is kind:
                tools[place] = schemas[tool.__name__]


def calling_trainer() -> Any:
    """The `GRPOTrainer` that is calling an `environment_factory`, which trl does not tell it."""
    from trl import GRPOTrainer

    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), GRPOTrainer):
        frame = frame.f_back
    return frame and frame.f_locals["self"]
