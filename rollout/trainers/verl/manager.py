"""The trainer's side: it refuses settings that would spoil a reward, and raises workers' errors."""

from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, ClassVar

import ray
from verl.trainer.ppo.v1 import AgentLoopManagerTQ, get_trainer_cls
from verl.utils.tensordict_utils import assign_non_tensor_data

from rollout_transports.errors import UsageError

from ...collection.group_size import require_comparable
from ..bridge import Bridge, DatasetMethod
from ..connection import ConnectionSettings
from ..prompts import dataset
from . import shim, worker


@wraps(dataset)
def _dataset(*arguments: Any, **options: Any) -> Any:
    rows = dataset(*arguments, **options)
    return rows.add_column("data_source", [worker.NAME] * len(rows))


class Rollouts(Bridge):
    """The env of a `RolloutManager`. Each of verl's agent-loop workers opens a pool of its own.

    Save its `dataset` with `to_parquet`, for `data.train_files`.

    Args:
        endpoints: As for `Pool`, or a `Mix` of pools that need not be open.
        **options: As for `rollout.trainers.trl.Rollouts`, with its `task`, and `images`.

    Raises:
        UsageError: An argument is bad.
    """

    dataset = DatasetMethod(_dataset)


class RolloutManager(AgentLoopManagerTQ):
    """verl's `agent_loop_manager_class`. Subclass it with `env = Rollouts(...)`.

    Raises `UsageError` if there is no `env`, or if a setting of verl's would spoil the rewards.
    """

    env: ClassVar[Rollouts]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not isinstance(getattr(self, "env", None), Rollouts):
            raise UsageError(f"{type(self).__name__} names no env; give it `env = Rollouts(...)`")
        _check_config(self.config, self.env.settings)
        if self.env.settings.bridge.credits_steps:
            _check_config_for_credit(self.config)
            shim.install(get_trainer_cls(self.config.trainer.v1.trainer_mode))
        self._installed = False

    def generate_sequences(self, prompts: Any) -> None:
        """Start a batch. Raises what should stop the training, which a worker would only log."""
        calls = [each.__ray_call__ for each in self.agent_loop_workers]
        if not self._installed:
            installs = [
                call.remote(worker.install, self._settings_for(index), index, len(calls))
                for index, call in enumerate(calls)
            ]
            ray.get(installs)
            self._installed = True
        # verl has no place in its log for an agent loop's metrics.
        for index, metrics in enumerate(ray.get([call.remote(worker.report) for call in calls])):
            if any(metrics[key] for key in metrics if key.endswith("episodes/count")):
                print(f"worker-{index}", *(f"{k}:{v:g}" for k, v in metrics.items()), sep=" - ")
        if "agent_name" not in prompts:
            assign_non_tensor_data(prompts, "agent_name", worker.NAME)
        assign_non_tensor_data(prompts, worker.VALIDATING, "validate" in prompts)
        super().generate_sequences(prompts)

    def _settings_for(self, index: int) -> ConnectionSettings:
        """Give a worker a subdirectory of `out`, since a record has only one writer."""
        settings = self.env.settings
        out = settings.bridge.out and Path(settings.bridge.out, f"worker-{index}")
        return replace(settings, bridge=settings.bridge.replace(out=out))


def _check_config(config: Any, settings: ConnectionSettings) -> None:
    """Raise `UsageError` for a setting of verl's that would spoil the rewards or the gradient."""
    rollout, options = config.actor_rollout_ref.rollout, settings.model
    if not config.trainer.use_v1:
        raise UsageError(
            "verl's legacy trainer cannot leave a failed episode out of its group's baseline; "
            "set trainer.use_v1=True"
        )
    if config.reward.reward_model.enable:
        raise UsageError(
            "an episode has one reward, which is its score; set "
            "reward.reward_model.enable=False, and call the reward model from score="
        )
    if rollout.enable_rollout_routing_replay:
        raise UsageError(
            "episodes do not keep their routed experts; set "
            "actor_rollout_ref.rollout.enable_rollout_routing_replay=False"
        )
    if (options.episode_tokens or 0) > rollout.response_length:
        raise UsageError(
            f"episode_tokens is over data.max_response_length ({rollout.response_length:,}); "
            "raise that, or leave episode_tokens out"
        )
    has_several_rows = options.history is not None or options.thinking == "strip"
    if (has_several_rows or settings.harness) and config.algorithm.adv_estimator != "grpo":
        raise UsageError(
            "a harness, history and thinking='strip' can give an episode several rows, which only "
            "verl's grpo counts as one; leave them out, or set algorithm.adv_estimator=grpo"
        )
    if options.structured and not worker.can_hold_to_schema(config):
        raise UsageError(
            "structured needs vLLM or SGLang, and logprobs under a schema are not the model's own; "
            "use one of those with no algorithm.rollout_correction, or leave structured out"
        )
    require_comparable(settings.bridge, rollout.n, "set actor_rollout_ref.rollout.n to 2 or more")


def _check_config_for_credit(config: Any) -> None:
    """Raise `UsageError` for a setting that the steps' own advantages would leave unused."""
    if config.algorithm.adv_estimator != "grpo":
        raise UsageError(
            "tree and credit give each step a group-relative advantage, so "
            f"{config.algorithm.adv_estimator} would not be used; set algorithm.adv_estimator=grpo"
        )
    if config.algorithm.use_kl_in_reward:
        raise UsageError(
            "tree and credit take their advantages from the scores alone; set "
            "algorithm.use_kl_in_reward=False, and actor_rollout_ref.actor.use_kl_loss=True"
        )
    if config.actor_rollout_ref.actor.policy_loss.loss_mode == "geo_mean":
        raise UsageError(
            "tree and credit give each step its own advantage, and geo_mean averages those over a "
            "row; choose another actor_rollout_ref.actor.policy_loss.loss_mode"
        )
