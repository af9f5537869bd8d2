"""Everything that relies on trl's private parts, which change from one release to the next."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from traceback import walk_stack
from typing import Any

from rollout_transports.errors import UsageError

Rows = list[dict[str, Any]]

_SUPPORTED = ("1.20", "1.21")
_MEANS = ("metrics/", "episodes/steps", "episodes/reward")
_RELEASE = ".".join(version("trl").split(".")[:2])


def check_version() -> None:
    if _RELEASE not in _SUPPORTED:
        raise ImportError(
            f"rollout.trainers.trl works with trl {' and '.join(_SUPPORTED)}, and {_RELEASE} is "
            f"installed; pip install 'trl=={_SUPPORTED[-1]}.*'"
        )


def check_ranks(trainer: Any) -> None:
    if getattr(trainer, "_tp_size", 1) > 1:
        raise UsageError(
            "tensor parallel ranks must all hold the same batch, and each would play episodes of "
            "its own; leave tp_size at 1, and shard the model with FSDP or DeepSpeed"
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
    no_images: tuple[Any, ...] = (None, {}) if _RELEASE == "1.20" else (None,)
    completions, logprobs, _ = trainer._generate_single_turn(prompts, *no_images, num_generations=1)
    return completions, logprobs


def stop_at(trainer: Any, stop_ids: Sequence[int]) -> None:
    """trl adds the template's end of turn only for a dataset of chats, and we always send one."""
    trainer.eos_token_ids = ends = list(dict.fromkeys([*trainer.eos_token_ids, *stop_ids]))
    if trainer.use_vllm:
        settings = trainer.vllm_generation.generation_kwargs
        settings["stop_token_ids"] = sorted({*ends, *(settings.get("stop_token_ids") or ())})
    else:
        given = trainer.generation_config.eos_token_id or ()
        ends = sorted({*ends, *([given] if isinstance(given, int) else given)})
        trainer.generation_config.eos_token_id = trainer.generation_kwargs["eos_token_id"] = ends


@contextmanager
def engine_awake(trainer: Any) -> Iterator[None]:
    """trl 1.20 puts a colocated vLLM to sleep after every turn, which discards its weights."""
    engine = trainer.vllm_generation if trainer.use_vllm and _RELEASE == "1.20" else None
    if not (engine and engine.mode == "colocate" and engine.enable_sleep_mode):
        yield
        return
    if engine._llm_weights_sleeping:
        engine.sync_weights()
    engine.llm.wake_up(tags=["kv_cache"])
    engine.enable_sleep_mode = False
    try:
        yield
    finally:
        engine.llm.sleep(level=2)
        engine.enable_sleep_mode = engine._llm_weights_sleeping = True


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
    for frame, _ in walk_stack(inspect.currentframe()):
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


def fit_turns(loop: Any, context: float) -> None:
    """trl always asks for `max_completion_length` tokens, which vLLM may refuse as too many."""
    post = loop._post

    def fitted(path: str, payload: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if prompt := payload.get("prompt") or payload.get("token_ids"):
            sampling = payload.get("sampling_params", payload)
            sampling["max_tokens"] = int(min(sampling["max_tokens"], context - len(prompt)))
        return post(path, payload, *args, **kwargs)

    loop._post = fitted


def log_metrics(trainer: Any, metrics: Mapping[str, float]) -> None:
    for name, value in metrics.items():
        trainer._log_metric(name, value)


def push_metrics(loop: Any, metrics: Mapping[str, float]) -> None:
    """trl would sum a user's `word_count` for its name, but it always averages a pair."""
    pairs = {name: (value, 1.0) for name, value in metrics.items() if name.startswith(_MEANS)}
    loop._push_metrics({**metrics, **pairs})


def around_rewards(
    trainer: Any,
    before: Callable[[list[Any], list[list[int]]], None],
    after: Callable[[Rows, list[Any], Any], Any],
) -> None:
    """Call `before(completions, their ids)` ahead of all the reward functions.

    `after(rows, completions, rewards)` returns the rewards to use. Those have a column for each
    function, and a row for each episode of every rank. It may change `completions`, for the log.
    """
    calculate = trainer._calculate_rewards

    def calculate_rewards(rows: Rows, prompts: Any, completions: list[Any], ids: Any) -> Any:
        before(completions, ids)
        return after(rows, completions, calculate(rows, prompts, list(completions), ids))

    trainer._calculate_rewards = calculate_rewards


def around_tool_batches(
    trainer: Any, note: Callable[[Rows], None], failed: Callable[[], Sequence[bool]]
) -> None:
    """Show `note` all the rows, which trl resets one at a time, and then mask the failed ones.

    Their advantage is 0 already, but a KL or entropy term would still train on their tokens, and
    the count that the loss is divided by would include them.
    """
    play = trainer._generate_and_score_completions

    def generate_and_score(rows: Rows) -> Any:
        note(rows)
        batch = play(rows)
        batch["tool_mask"][[row for row, flag in enumerate(failed()) if flag]] = 0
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

    owners = (frame.f_locals.get("self") for frame, _ in walk_stack(inspect.currentframe()))
    return next((each for each in owners if isinstance(each, GRPOTrainer)), None)
