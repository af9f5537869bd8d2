"""The trainer's side: it refuses settings that would spoil a reward, and raises workers' errors."""

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import ray
from verl.trainer.ppo.v1 import AgentLoopManagerTQ
from verl.utils.tensordict_utils import assign_non_tensor_data

from rollout_transports.errors import UsageError

from ...episodes.rules import RESTARTS
from ...pool.targets import Targets
from ..player import AgentHook
from ..prompts import dataset
from . import worker as player


class Rollouts(AgentHook):
    """The env of a `RolloutManager`. Each of verl's agent-loop workers opens a pool of its own.

    Args:
        endpoints: As for `Pool`.
        restarts: As for `collect`.
        **options: As for `rollout.trainers.trl.Rollouts` in a `RolloutLoop`.
    """

    def __init__(self, endpoints: Targets, *, restarts: int = RESTARTS, **options: Any) -> None:
        super().__init__(endpoints, restarts, **options)

    @staticmethod
    def dataset(tasks: Iterable[Mapping[str, Any]], *, prompt: str = "", system: str = "") -> Any:
        """A `Dataset` with one row per task. Save it with `to_parquet`, for `data.train_files`.

        `prompt` comes before the env's own text, and `system` is a system message.
        """
        rows = dataset(tasks, prompt=prompt, system=system)
        return rows.add_column("data_source", [player.NAME] * len(rows))

    def _for_worker(self, name: str) -> Self:
        """A copy that stores its episodes in a subdirectory, since a record has only one writer."""
        own = copy.copy(self)
        own._out = None if self._out is None else Path(self._out, name)
        return own

    def _check(self, config: Any) -> None:
        rollout, agent = config.actor_rollout_ref.rollout, self._agent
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
        if (agent.episode_tokens or 0) > rollout.response_length:
            raise UsageError(
                f"episode_tokens is over data.max_response_length ({rollout.response_length:,}); "
                "raise that, or leave episode_tokens out"
            )
        has_several_rows = agent.history is not None or agent.thinking == "strip"
        if has_several_rows and config.algorithm.adv_estimator != "grpo":
            raise UsageError(
                "history and thinking='strip' give an episode several rows, which only verl's grpo "
                "counts as one; leave them out, or set algorithm.adv_estimator=grpo"
            )


class RolloutManager(AgentLoopManagerTQ):
    """Subclass it with `env = Rollouts(...)`, and name that as verl's `agent_loop_manager_class`.

    Raises `UsageError` if there is no `env`, or if a setting of verl's would spoil the rewards.
    """

    env: ClassVar[Rollouts]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not isinstance(getattr(self, "env", None), Rollouts):
            raise UsageError(f"{type(self).__name__} names no env; give it `env = Rollouts(...)`")
        self.env._check(self.config)
        self._installed = False

    def generate_sequences(self, prompts: Any) -> None:
        """Start a batch. Raises what should stop the training, which a worker would only log."""
        workers = {f"worker-{at}": it.__ray_call__ for at, it in enumerate(self.agent_loop_workers)}
        if not self._installed:
            installs = [
                call.remote(player.install, self.env._for_worker(name), at, len(workers))
                for at, (name, call) in enumerate(workers.items())
            ]
            ray.get(installs)
            self._installed = True
        reports = ray.get([call.remote(player.report) for call in workers.values()])
        # verl has no place in its log for an agent loop's figures.
        for name, figures in zip(workers, reports, strict=True):
            if figures.get("episodes/count"):
                print(name, *(f"{key}:{value:g}" for key, value in figures.items()), sep=" - ")
        if "agent_name" not in prompts:
            assign_non_tensor_data(prompts, "agent_name", player.NAME)
        assign_non_tensor_data(prompts, player.VALIDATING, "validate" in prompts)
        super().generate_sequences(prompts)
