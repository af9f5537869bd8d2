"""Everything that relies on trl's private parts, which change from one release to the next."""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from traceback import walk_stack
from typing import Any

from rollout_transports.errors import UsageError

Rows = list[dict[str, Any]]

_SUPPORTED = ("1.20", "1.21")
_IS_A_MEAN = re.compile("(^|/)(metrics/|episodes/steps|episodes/reward)")
_RELEASE = ".".join(version("trl").split(".")[:2])


def check_version() -> None:
    """Raise `ImportError` unless the installed trl is a release that this file knows."""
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


def check_sampling(trainer: Any, *, structured: bool = False) -> None:
    """Refuse restricted sampling. trl corrects for it with a mask that no `rollout_func` gives."""
    if trainer.use_vllm and trainer.vllm_generation.return_sampling_mask:
        raise UsageError(
            "under vLLM, top_p, top_k and min_p would bias the gradient, because trl takes no "
            "sampling mask from a rollout_func; leave them unset in GRPOConfig, or use ToolEnvs"
        )
    if structured and (not trainer.use_vllm or needs_logprobs(trainer)):
        raise UsageError(
            "structured needs vLLM to hold replies to a schema, and trl's correction for vLLM "
            "would then cancel the gradient; in GRPOConfig set use_vllm=True and "
            "vllm_importance_sampling_correction=False, or leave structured out"
        )


def generate(
    prompts: list[list[int]], trainer: Any
) -> tuple[list[list[int]], list[list[float]] | None]:
    """Generate one completion for each prompt, with the engine that the trainer is set up with."""
    no_images: tuple[Any, ...] = (None, {}) if _RELEASE == "1.20" else (None,)
    completions, logprobs, _ = trainer._generate_single_turn(prompts, *no_images, num_generations=1)
    return completions, logprobs


def limit_turns(trainer: Any, stop_ids: Sequence[int], max_tokens: int | None) -> None:
    """Make the trainer's engine end each turn at a stop id, or after `max_tokens`."""
    trainer.eos_token_ids = ends = list(dict.fromkeys([*trainer.eos_token_ids, *stop_ids]))
    if trainer.use_vllm:
        settings = trainer.vllm_generation.generation_kwargs
        settings["stop_token_ids"] = sorted({*ends, *(settings.get("stop_token_ids") or ())})
        if max_tokens:
            own = settings.get("max_tokens") or trainer.max_completion_length
            settings["max_tokens"] = min(max_tokens, own or max_tokens)
        return
    config = trainer.generation_config
    given = config.eos_token_id or ()
    ends = sorted({*ends, *([given] if isinstance(given, int) else given)})
    config.eos_token_id = trainer.generation_kwargs["eos_token_id"] = ends
    if max_tokens:
        most = min(max_tokens, config.max_new_tokens or max_tokens)
        config.max_new_tokens = trainer.generation_kwargs["max_new_tokens"] = most


def set_schema(trainer: Any, schema: Mapping[str, Any] | None) -> None:
    """Make the trainer's vLLM hold every reply to a JSON schema."""
    trainer.vllm_generation.generation_kwargs["structured_outputs"] = {"json": schema}


@contextmanager
def engine_awake(trainer: Any) -> Iterator[None]:
    """Keep a colocated vLLM awake. trl 1.20 would drop its weights after every turn."""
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
    """Return whether the trainer corrects its loss with the sampler's logprobs."""
    return bool(trainer.use_vllm and trainer.vllm_importance_sampling_correction)


def context_size(trainer: Any) -> float:
    """Return the size of the model's context, or the smaller one that vLLM was given."""
    limits = [getattr(trainer.model.config.get_text_config(), "max_position_embeddings", None)]
    if trainer.use_vllm:
        limits.append(trainer.args.vllm_max_model_length)
    return float(min(filter(None, limits), default=math.inf))


def dataset_rows(prompts: Sequence[Any]) -> Rows:
    """Return the dataset's rows for these prompts, which trl does not give a `rollout_func`."""
    for frame, _ in walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "_generate_and_score_completions":
            return list(frame.f_locals["inputs"])
    return [{} for _ in prompts]


def watch_rows(loop: Any) -> dict[int, dict[str, Any]]:
    """Return a dict that gains the dataset's row for each group that the async loop begins."""
    rows, repeat = dict[int, dict[str, Any]](), loop._repeat_iterator

    def repeat_iterator() -> Iterator[tuple[int, int, Any]]:
        for group, index, row in repeat():
            if row is not None:
                rows[group] = row
            yield group, index, row

    loop._repeat_iterator = repeat_iterator
    return rows


async def served_context_size(loop: Any) -> float:
    """Return the context size of the async loop's vLLM server, or infinity if it uses none."""
    from trl.trainer.async_grpo_trainer import AsyncRolloutLoop

    if type(loop).generate_one_turn is not AsyncRolloutLoop.generate_one_turn:
        return math.inf

    async def ask() -> Any:
        async with loop.session.get(f"{loop.vllm_server_url}/v1/models") as response:
            response.raise_for_status()
            return await response.json()

    models = (await loop._retry(ask, max_attempts=30, label="vllm /v1/models"))["data"]
    return float(max(filter(None, (e.get("max_model_len") for e in models)), default=math.inf))


def limit_async_turns(loop: Any, context: float, max_tokens: float) -> None:
    """Make the async loop ask for no more than `max_tokens`, nor than the context has left."""
    post = loop._post

    def post_with_limit(path: str, payload: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if prompt := payload.get("prompt") or payload.get("token_ids"):
            sampling = payload.get("sampling_params", payload)
            most = min(sampling["max_tokens"], max_tokens, context - len(prompt))
            sampling["max_tokens"] = int(most)
        return post(path, payload, *args, **kwargs)

    loop._post = post_with_limit


def log_metrics(trainer: Any, metrics: Mapping[str, float]) -> None:
    for name, value in metrics.items():
        trainer._log_metric(name, value)


def push_metrics(loop: Any, metrics: Mapping[str, float]) -> None:
    """Log the async loop's metrics. A mean goes as a pair, or trl would sum one named `*_count`."""
    pairs = {name: (value, 1.0) for name, value in metrics.items() if _IS_A_MEAN.search(name)}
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


def weigh_rows(trainer: Any) -> None:
    """Let a row's `env_mask` hold its weight in place of 1, and apply that to its advantage.

    The mask is the one column that reaches the loss, and trl sums it to count the batch's tokens.
    """
    if _RELEASE == "1.20" and needs_logprobs(trainer):  # it reads the mask before the loss
        raise UsageError(
            "trl 1.20 would misread the weights of a harness's rows; install trl 1.21, or set "
            "vllm_importance_sampling_correction=False"
        )
    compute = trainer.compute_loss

    def compute_loss(model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        mask, advantages = inputs["tool_mask"], inputs["advantages"]
        if trainer.loss_type not in ("grpo", "sapo"):  # which take the mean of a row's tokens
            advantages = advantages * mask.amax(dim=1)
        weighed = {"tool_mask": (mask > 0).long(), "advantages": advantages}
        return compute(model, inputs | weighed, *args, **kwargs)

    trainer.compute_loss = compute_loss


def sequences_of(rollout: Any) -> list[Any]:
    """Return the rows that the async loop makes of a `Rollout`."""
    from trl.trainer.async_grpo_trainer import _chain_to_sequences

    return list(_chain_to_sequences(rollout)[0])


def around_tool_batches(
    trainer: Any, prepare: Callable[[Rows], Rows], failed: Callable[[], Sequence[bool]]
) -> None:
    """Pass each batch's rows through `prepare` before it is played, and mask failed ones after.

    Their advantage is 0 already, but a KL or entropy term would still train on their tokens, and
    the count that the loss is divided by would include them.
    """
    play = trainer._generate_and_score_completions

    def generate_and_score(rows: Rows) -> Any:
        batch = play(prepare(rows))
        batch["tool_mask"][[row for row, flag in enumerate(failed()) if flag]] = 0
        trained = (batch["completion_mask"] * batch["tool_mask"]).sum()
        batch["num_items_in_batch"] = trainer.accelerator.gather(trained).sum()
        return batch

    trainer._generate_and_score_completions = generate_and_score


def env_type_of(trainer: Any, row: Mapping[str, Any]) -> type | None:
    """Return the class of the env that trl will give a row, since it may have several factories."""
    envs = trainer._environment_pool.get(
        row.get("environment") if trainer._multi_environment else None
    )
    return type(envs[0]) if envs else None


def show_tools(trainer: Any, env_type: type, schemas: Mapping[str, dict[str, Any]]) -> None:
    """Put these schemas in the prompt, for the methods of `env_type` that have their names.

    trl would make them from type hints, which cannot hold nested models, bounds or defaults.
    """
    for tools in trainer._env_tools.values():
        for place, tool in enumerate(tools):
            if type(getattr(tool, "__self__", None)) is env_type:
                tools[place] = schemas[tool.__name__]


def calling_trainer() -> Any:
    """Return the `GRPOTrainer` that is calling an `environment_factory`, from the stack."""
    from trl import GRPOTrainer

    owners = (frame.f_locals.get("self") for frame, _ in walk_stack(inspect.currentframe()))
    return next((each for each in owners if isinstance(each, GRPOTrainer)), None)
