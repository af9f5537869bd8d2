"""Wraps the Gymnasium vector env as a `VecEnv`, which is all that stable-baselines3 takes."""

import time
from typing import Any, Self

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from rollout_transports.errors import UsageError

from ...options import EnvOptions, PlayOptions, accepts
from ...pool.context import PoolStats
from ...pool.targets import Targets
from ..gym.lockstep import Transition
from ..gym.vector_env import NOT_FOR_VECTOR_ENVS, PoolVectorEnv


class PoolVecEnv(VecEnv):
    """A stable-baselines3 `VecEnv` of remote sessions, with the arguments of `PoolVectorEnv`.

    It reports `info["episode"]` itself, and only for scored episodes. A `VecMonitor` around it
    would count the part of a lost episode as a score.
    """

    @accepts(EnvOptions, PlayOptions, without=NOT_FOR_VECTOR_ENVS)
    def __init__(self, endpoints: Targets, *, num_envs: int, **options: Any) -> None:
        self._envs = envs = PoolVectorEnv(
            endpoints, num_envs=num_envs, autoreset_mode="same_step", **options
        )
        super().__init__(num_envs, envs.single_observation_space, envs.single_action_space)
        self._returns = np.zeros(num_envs)
        self._lengths = np.zeros(num_envs, dtype=int)
        self._started = time.monotonic()

    def reset(self) -> Any:
        if any(each != self._options[0] for each in self._options):
            raise UsageError("the envs share their reset options; give set_options one dict")
        observations, _ = self._envs.reset(seed=self._seeds[0], options=self._options[0])
        self.reset_infos = list(map(self._own_info, self._envs._lockstep.latest))
        self._reset_seeds()
        self._reset_options()
        self._returns[:], self._lengths[:] = 0, 0
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        observations, transitions, latest = self._envs._transitions(self._actions)
        rewards = np.array([each.reward for each in transitions])
        dones = np.array([each.terminated or each.truncated for each in transitions])
        self._returns += rewards
        self._lengths += 1
        infos = list(map(self._info_of, transitions))
        for index in np.flatnonzero(dones):
            last, info = transitions[index], infos[index]
            info |= last.info | {"terminal_observation": self._envs._typed_observation(last)}
            if last.terminated or info["outcome"] == "truncated":
                info["episode"] = {
                    "r": float(self._returns[index]),
                    "l": int(self._lengths[index]),
                    "t": time.monotonic() - self._started,
                }
            self.reset_infos[index] = self._own_info(latest[index])
        self._returns[dones], self._lengths[dones] = 0, 0
        return observations, rewards.astype(np.float32), dones, infos

    def stats(self) -> PoolStats:
        """Return what the pool has counted."""
        return self._envs.stats()

    def close(self) -> None:
        self._envs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        chosen = list(self._get_indices(indices))
        if attr_name == "action_masks" and not self._envs.has_masks:
            raise AttributeError("the adapter has no action_mask")
        if attr_name in ("action_masks", "render_mode"):
            return [getattr(self._envs, attr_name)] * len(chosen)
        if attr_name.endswith("_space"):
            return [getattr(self, attr_name)] * len(chosen)
        values = self._envs.get_attr(attr_name)
        return [values[index] for index in chosen]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        chosen = dict.fromkeys(self._get_indices(indices), value)
        if attr_name != "task" and self._envs._gym:
            return self._envs._gym.set_attribute(attr_name, chosen)
        tasks = dict(enumerate(self._envs.get_attr("task"))) | chosen
        self._envs.set_attr(attr_name, list(tasks.values()))

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        chosen = list(self._get_indices(indices))
        if self._envs._gym:
            return list(self._envs._gym.call(chosen, method_name, args, kwargs))
        if method_name == "action_masks":
            return list(self._envs.action_masks()[chosen])
        return list(self._envs.call(method_name))  # which says why it cannot be called

    def get_images(self) -> Any:
        return self._envs.render()

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        # Saying so makes evaluate_policy trust info["episode"], and so skip lost episodes.
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def _info_of(self, transition: Transition) -> dict[str, Any]:
        is_cut = transition.truncated and not transition.terminated
        return self._own_info(transition) | {"TimeLimit.truncated": is_cut}

    def _own_info(self, transition: Transition) -> dict[str, Any]:
        """Return a Gymnasium env's info as it is, and any other env's metadata under that key."""
        metadata = transition.metadata
        return {"metadata": metadata} if metadata and not self._envs._gym else metadata
