"""Everything that relies on trl's private parts, which change from one release to the next."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.metadata import version
from types import FrameType
from typing import Any

from rollout_transports.errors import UsageError

Rows = list[dict[str, Any]]
Flags = Callable[[Rows], Sequence[bool]]

_SUPPORTED = ["1", "20"]
_MEANS = ("metrics/", "episodes/steps", "episodes/reward")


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


def needs_logprobs(trainer: Any) -> bool:
    return bool(trainer.use_vllm and trainer.vllm_importance_sampling_correction)


def context_size(trainer: Any) -> float:
    """The model's own limit, or the lower one that vLLM was given."""
    limits = [getattr(trainer.model.config.get_text_config(), "max_position_embeddings", None)]
    if trainer.use_vllm:
        limits.append(trainer.args.vllm_max_model_length)
    return float(min(filter(None, limits), default=math.inf))


def rows_of(prompts: Sequence[Any]) -> Rows:
    """The dataset's rows behind these prompts, which trl does not give a `rollout_func`."""
    for frame in _callers():
        if frame.f_code.co_name == "_generate_and_score_completions":
            return list(frame.f_locals["inputs"])
    return [{} for _ in prompts]


def watch_rows(loop: Any) -> dict[int, dict[str, Any]]:
    """Fills with the dataset's row of each group that the async loop begins."""
    rows, repeat = dict[int, dict[str, Any]](), loop._repeat_iterator

    def repeat_iterator() -> Iterator[tuple[int, int, Any]]:
        for group, index, row in repeat():
            if row is not None:
                rows[group] = row
            yield group, index, row

    loop._repeat_iterator = repeat_iterator
    return rows


async def served_context_size(loop: Any) -> float:
    """Of the async loop's vLLM server, unless the loop generates in some other way."""
    from trl.trainer.async_grpo_trainer import AsyncRolloutLoop

    if type(loop).generate_one_turn is not AsyncRolloutLoop.generate_one_turn:
        return math.inf

    async def ask() -> Any:
        async with loop.session.get(f"{loop.vllm_server_url}/v1/models") as response:
            response.raise_for_status()
            return await response.json()

    models = (await loop._retry(ask, max_attempts=30, label="vllm /v1/models"))["data"]
    return float(max(filter(None, (e.get("max_model_len") for e in models)), default=math.inf))


def log_as(trainer: Any, messages_of: Callable[[dict[str, Any]], Any]) -> None:
    """trl would log all of an episode's text as the model's. Reward functions still get that."""
    calculate = trainer._calculate_rewards

    def calculate_rewards(rows: Rows, prompts: Any, completions: list[Any], *more: Any) -> Any:
        rewards = calculate(rows, prompts, list(completions), *more)
        completions[:] = map(messages_of, rows)
        return rewards

    trainer._calculate_rewards = calculate_rewards


def log_metrics(trainer: Any, metrics: Mapping[str, float]) -> None:
    for name, value in metrics.items():
        trainer._log_metric(name, value)


def push_metrics(loop: Any, metrics: Mapping[str, float]) -> None:
    """trl would sum a user's `word_count` for its name, but it always averages a pair."""
    pairs = {name: (value, 1.0) for name, value in metrics.items() if name.startswith(_MEANS)}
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

    owners = (frame.f_locals.get("self") for frame in _callers())
    return next((each for each in owners if isinstance(each, GRPOTrainer)), None)


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame := frame and frame.f_back:
        yield frame
