"""Steps the sessions of any env, with an adapter between its messages and arrays."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from rollout_envs.adapters.adapter import Adapter
from rollout_transports.errors import ProtocolError, UsageError
from rollout_transports.messages import StepResult
from rollout_transports.wire.replies import BAD_REWARD

from ...options import PlayOptions
from ...pool.env_settings import EnvSettings
from .lockstep import AddInfo, Lockstep, Transition


class AdapterLockstep(Lockstep):
    """A `Lockstep` whose spaces are the adapter's. Its envs have one attribute, their `task`."""

    def __init__(self, settings: EnvSettings, options: PlayOptions, task: dict[str, Any]) -> None:
        super().__init__(settings, options)
        self._adapter = adapter = settings.adapter
        self.observation_space, self.action_space = adapter.observation_space, adapter.action_space
        self._tasks = [task] * settings.size
        self._warned: set[str] = set()

    def reset_for(self, index: int, seed: int | None, task: Mapping[str, Any]) -> Any:
        seed = self._new_seed() if seed is None else seed  # or the episode could not be replayed
        return {"seed": seed, **task, **self._tasks[index], **(self._options[index] or {})}

    def own_info(self, transition: Transition) -> dict[str, Any]:
        metadata = transition.metadata
        return ({"metadata": metadata} if metadata else {}) | transition.info

    def infos(self, transitions: Sequence[Transition], add: AddInfo) -> dict[str, Any]:
        infos: dict[str, Any] = {}
        for index, transition in enumerate(transitions):
            info = transition.info
            if info and transition is not self.latest[index]:
                info = info | {"final_obs": self.typed_observation(transition), "final_info": info}
            add(infos, info, index)
        # An array of dicts, since a key may differ in type by env.
        has_some = np.array([bool(each.metadata) for each in transitions])
        dicts = np.array([each.metadata for each in transitions], dtype=object)
        return infos | {"metadata": dicts, "_metadata": has_some} if has_some.any() else infos

    def call(
        self, indices: Sequence[int], name: str, arguments: Sequence[Any], named: Mapping[str, Any]
    ) -> list[Any]:
        if name == "task":
            return self.get_attribute(indices, name)
        if name != "action_masks":
            raise UsageError(f"{name} cannot be called on a remote env; it has reset and step")
        replies = [self.latest[index].reply for index in indices]
        masks = [each and deepcopy(self._adapter.action_mask(each.observation)) for each in replies]
        if any(each is None for each in masks):
            raise UsageError("there are no masks; reset first, and give the adapter an action_mask")
        return list(np.asarray(masks, dtype=bool))

    def get_attribute(self, indices: Sequence[int], name: str) -> list[Any]:
        if name == "task":
            return [dict(self._tasks[index]) for index in indices]
        if name == "action_masks" and type(self._adapter).action_mask is not Adapter.action_mask:
            return [self._method(index, name) for index in indices]
        if name in ("observation_space", "action_space", "metadata", "render_mode"):
            return [getattr(self, name)] * len(indices)
        raise AttributeError(f"a remote env has no {name}")

    def set_attribute(self, name: str, values: Mapping[int, Any]) -> None:
        if name != "task":
            raise UsageError(f"{name} cannot be set on a remote env; send it in `task`")
        if not all(isinstance(each, Mapping) for each in values.values()):
            raise UsageError(f"task is a dict of reset arguments, or a list of {len(self._tasks)}")
        for index, task in values.items():
            self._tasks[index] = dict(task)

    def _warn_of_doubts(self, indices: Iterable[int]) -> None:
        settings = self.pool.inner.context.settings
        for index in indices if self._channels else ():
            for kind, message in self._channels[index].lease.cautions(settings).items():
                if kind not in self._warned:
                    self._warned.add(kind)
                    warnings.warn(f"{kind.partition(' ')[0]}: {message}", stacklevel=1)

    def _steps_for(self, actions: dict[int, Any]) -> list[Any]:
        return [deepcopy(self._adapter.from_array(each)) for each in actions.values()]

    def _advance(self, transition: Transition, result: StepResult) -> Transition:
        if BAD_REWARD in result.metadata:
            error = ProtocolError(f"the reward was {result.metadata[BAD_REWARD]}; fix the env")
            return self._end_on_error(transition, error)
        steps = transition.steps + 1
        terminated = result.done and not (result.truncated or self._adapter.was_truncated(result))
        truncated = not terminated and (result.done or steps >= self._max_steps)
        info: dict[str, Any] = {}
        if terminated or truncated:
            self._count_finished()
            info = {"outcome": "done" if terminated else "truncated", "lost": False}
        reward = result.reward or 0.0
        return Transition(
            self._array_of(result), reward, terminated, truncated, info, steps, result
        )

    def _array_of(self, result: StepResult) -> Any:
        """Return a copy of the observation's array, since an adapter may reuse one buffer."""
        return deepcopy(self._adapter.to_array(result.observation))
