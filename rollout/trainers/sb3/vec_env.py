"""Presents a batch of envs as a `VecEnv`, which is all that stable-baselines3 takes."""

import time
from functools import cached_property
from typing import Any, Self

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from rollout_transports.errors import UsageError

from ...options import EnvOptions, PlayOptions, accepts
from ...pool.context import PoolStats
from ...pool.targets import Targets
from ..gym.env_batch import NOT_FOR_VECTOR_ENVS, EnvBatch


class PoolVecEnv(VecEnv):
    """A stable-baselines3 `VecEnv`, with the arguments of `PoolVectorEnv`.

    It reports `info["episode"]` itself, and only for scored episodes. A `VecMonitor` around it
    would count the part of a lost episode as a score.
    """

    @accepts(EnvOptions, PlayOptions, without=NOT_FOR_VECTOR_ENVS)
    def __init__(self, endpoints: Targets, *, num_envs: int, **options: Any) -> None:
        self._batch = EnvBatch(endpoints, num_envs, "same_step", **options)
        self._envs = envs = self._batch.envs
        super().__init__(num_envs, envs.observation_space, envs.action_space)
        self._returns = np.zeros(num_envs)
        self._lengths = np.zeros(num_envs, dtype=int)
        self._started = time.monotonic()

    def reset(self) -> Any:
        if any(each != self._options[0] for each in self._options):
            raise UsageError("the envs share their reset options; give set_options one dict")
        self._batch.reset(self._seeds[0], self._options[0] or None)
        self.reset_infos = list(map(self._envs.own_info, self._envs.latest))
        self._reset_seeds()
        self._reset_options()
        self._returns[:], self._lengths[:] = 0, 0
        return self._envs.stacked(self._envs.latest)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        transitions, envs = self._batch.step(self._actions), self._envs
        rewards = np.array([each.reward for each in transitions])
        dones = np.array([each.terminated or each.truncated for each in transitions])
        self._returns += rewards
        self._lengths += 1
        infos = [
            envs.own_info(each) | {"TimeLimit.truncated": each.truncated and not each.terminated}
            for each in transitions
        ]
        for index in np.flatnonzero(dones):
            last, info = transitions[index], infos[index]
            info["terminal_observation"] = envs.typed_observation(last)
            if (last.terminated or not last.has_failed) and not self._has_monitors:
                info["episode"] = {
                    "r": float(self._returns[index]),
                    "l": int(self._lengths[index]),
                    "t": time.monotonic() - self._started,
                }
            self.reset_infos[index] = envs.own_info(envs.latest[index])
        self._returns[dones], self._lengths[dones] = 0, 0
        return envs.stacked(envs.latest), rewards.astype(np.float32), dones, infos

    def stats(self) -> PoolStats:
        """Return what the pool has counted."""
        return self._envs.pool.stats()

    def close(self) -> None:
        self._envs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._envs.get_attribute(list(self._get_indices(indices)), attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._envs.set_attribute(attr_name, dict.fromkeys(self._get_indices(indices), value))

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        return self._envs.call(list(self._get_indices(indices)), method_name, args, kwargs)

    def get_images(self) -> Any:
        return self.env_method("render")

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        # Saying so makes evaluate_policy trust info["episode"], and so skip lost episodes.
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    @cached_property
    def _has_monitors(self) -> bool:
        """Whether each env has a `Monitor` of its own, which may see rewards before clipping."""
        try:
            return bool(self.get_attr("get_episode_rewards", 0))
        except AttributeError:
            return False
