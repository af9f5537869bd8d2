"""Everything that relies on trl's private parts, which change from one release to the next."""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from traceback import walk_stack
from typing import Any

import torch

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


def check_loss_by_token(trainer: Any) -> None:
    """Refuse a loss that would spread each token's advantage over its whole row."""
    if trainer.importance_sampling_level == "sequence":
        raise UsageError(
            "importance_sampling_level='sequence' gives every token of a row the same gradient "
            "weight, so a step's own advantage would be lost; set it to 'token' in GRPOConfig, or "
            "leave out tree and credit"
        )


def generate(
    prompts: list[list[int]], trainer: Any
) -> tuple[list[list[int]], list[list[float]] | None]:
    """Generate one completion for each prompt, with the engine that the trainer is set up with."""
    no_images: tuple[Any, ...] = (None, {}) if _RELEASE == "1.20" else (None,)
    completions, logprobs, _ = trainer._generate_single_turn(prompts, *no_images, num_generations=1)
    return completions, logprobs


def generate_with_logprobs(
    prompts: list[list[int]], trainer: Any
) -> tuple[list[list[int]], list[list[float]] | None]:
    """Do as `generate`. Only vLLM gives logprobs, so without it they take a forward pass."""
    from trl.models.utils import disable_gradient_checkpointing
    from trl.trainer.utils import pad

    completions, logprobs = generate(prompts, trainer)
    if logprobs is not None:
        return completions, logprobs
    sides = (prompts, "left"), (completions, "right")
    parts = [pad(list(map(torch.tensor, rows)), -1, side) for rows, side in sides]
    ids, args = torch.cat(parts, dim=1).to(trainer.accelerator.device), trainer.args
    # Sharded ranks must make as many passes as each other, whatever their numbers of prompts.
    size = args.per_device_train_batch_size if args.world_size == 1 else None
    model, checkpointing = trainer.model, args.gradient_checkpointing_kwargs
    with torch.no_grad(), disable_gradient_checkpointing(model, checkpointing):
        found = trainer._get_per_token_logps_and_entropies(
            model, ids.clamp(min=0), (ids >= 0).long(), parts[1].size(1), batch_size=size
        )[0]
    rows = zip(found.tolist(), completions, strict=True)
    return completions, [row[: len(written)] for row, written in rows]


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
    return list(_batch_in_progress().get("inputs") or ({} for _ in prompts))


def _batch_in_progress() -> Mapping[str, Any]:
    """Return the variables of the trainer's call that is making a batch, if there is one."""
    for frame, _ in walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "_generate_and_score_completions":
            return frame.f_locals
    return {}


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
            advantages = (advantages.t() * mask.amax(dim=1)).t()  # by row, or by token
        weighed = {"tool_mask": (mask > 0).long(), "advantages": advantages}
        return compute(model, inputs | weighed, *args, **kwargs)

    trainer.compute_loss = compute_loss


class TokenAdvantages:
    """Gives the loss an advantage for each token, in place of the one that trl has for each row.

    A `rollout_func` first meets its trainer in mid-batch, too late to wrap what makes that batch,
    and the rows are shuffled before the loss. So each row's number travels in its mask, negated.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._compute = trainer, trainer.compute_loss
        self._to_log: tuple[Mapping[str, list[float]], list[float]] | None = None
        trainer.compute_loss = self._compute_loss

    @staticmethod
    def dropped_rows() -> list[bool]:
        """Return which of this rank's rows trl keeps out of the loss, because they were cut."""
        return list((~_batch_in_progress()["completion_mask"].any(dim=1)).tolist())

    def set(self, masks: Sequence[Sequence[float]], advantages: Sequence[Sequence[float]]) -> None:
        """Set them for this rank's rows. Call it from the `after` of `around_rewards`."""
        batch = _batch_in_progress()
        carrier = batch["tool_mask"]
        self._masks, self._advantages = (
            carrier.new_tensor([[*row, *[0] * (carrier.size(1) - len(row))] for row in rows], **how)
            for rows, how in ((masks, {}), (advantages, {"dtype": torch.float32}))
        )
        self._masks *= batch["completion_mask"]
        numbers = torch.arange(1, len(carrier) + 1, device=carrier.device)
        carrier.copy_(-numbers.unsqueeze(1) * (self._masks > 0))
        batch["num_items_in_batch"].copy_(self._trainer.accelerator.gather(self._masks.sum()).sum())

    def log(self, means: Mapping[str, list[float]], advantages: list[float]) -> None:
        """Replace these means of the batch, and the advantages in its table, once trl has them."""
        self._to_log = means, advantages

    def _compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self._to_log:
            (means, advantages), self._to_log = self._to_log, None
            for name, values in means.items():
                self._trainer._metrics["train"][name][-len(values) :] = values
            self._trainer._logs["advantages"].extend(advantages)  # it holds one batch
        if (carrier := inputs["tool_mask"]).min() < 0:
            rows, length = -carrier.amin(dim=1).long() - 1, carrier.size(1)
            inputs = inputs | {
                "tool_mask": self._masks[rows, :length] * (carrier < 0),
                "advantages": self._advantages[rows, :length] * (carrier < 0),
            }
        return self._compute(model, inputs, *args, **kwargs)


def around_scoring(
    loop: Any, before: Callable[[Any], Sequence[float]], after: Callable[[list[Any]], None]
) -> None:
    """Call `before(group)` ahead of the async loop's reward functions, and then `after(samples)`.

    `before` returns each member's weight in the mean rewards that trl logs. There is a sample for
    each of the group's sequences in order, or none if the group is dropped.
    """
    score, calculate, by_function = loop._score_group, loop._calculate_rewards, list[Any]()

    async def calculate_rewards(group: Any) -> Any:
        by_function[:] = table = await calculate(group)
        return table

    async def score_group(group: Any) -> list[Any]:
        weights = before(group)
        samples: list[Any] = await score(group)
        names = ["reward", *(f"rewards/{name}/mean" for name in loop.reward_func_names)]
        for name, rewards in zip(names, [group.rewards, *by_function], strict=True):
            for reward, weight in zip(rewards.tolist(), weights, strict=True):
                if weight != 1 and not math.isnan(reward):  # trl has counted it once
                    loop._rates[name][0] += (weight - 1) * reward
                    loop._rates[name][1] += weight - 1
        after(samples)
        return samples

    loop._score_group, loop._calculate_rewards = score_group, calculate_rewards


def discount_tokens(loop: Any, count: int) -> None:
    """Keep tokens that a rollout shares with another out of the async loop's rate of generation."""
    loop._total_completion_tokens -= count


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
