"""Steps Gymnasium envs on a host, with their own arrays and infos in place of JSON."""

import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from rollout_envs.adapters.adapter import Adapter
from rollout_envs.gym_frames import GymFrames, dump_value
from rollout_transports.errors import RolloutError
from rollout_transports.messages import Encoded, Kind, StepResult

from ...options import PlayOptions
from ...pool.env_settings import EnvSettings
from ...pool.sync import SyncPool
from ...pool.targets import Hosted
from .lockstep import Lockstep, Transition


class GymLockstep(Lockstep):
    """A `Lockstep` whose spaces are the env's. They are `None` if it is no Gymnasium env."""

    def __init__(self, pool: SyncPool, options: PlayOptions) -> None:
        super().__init__(pool, options)
        self.pool = pool
        self._attributes: list[dict[str, Any]] = [{} for _ in self.latest]
        try:
            [found] = self._ask("state", {0: None})
        except BaseException:
            self.close()
            raise
        self.observation_space, self.action_space = (
            found["observation_space"],
            found["action_space"],
        )
        self.metadata: dict[str, Any] = dict(found["metadata"] or {})
        self.render_mode: str | None = found["render_mode"]
        self.has_masks: bool = found["has_masks"]

    @classmethod
    def open(cls, settings: EnvSettings, options: PlayOptions) -> Self | None:
        """Start the host and ask for the spaces. Return `None` for a server or an adapter."""
        if not settings.hosted or settings.options.adapter is not None:
            return None
        chosen = settings.options
        is_registered = all(isinstance(it, Hosted) and it.registration for it in settings.targets)
        if is_registered and chosen.pack is None:
            chosen = chosen.replace(pack=True)
        adapter = Adapter(replayable=True)  # the host restores the env's generator for a replay
        settings = replace(settings, options=chosen, adapter=adapter, gym_frames=GymFrames())
        return cls(SyncPool.from_settings(settings), options)

    def call(
        self, indices: Iterable[int], name: str, arguments: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Any, ...]:
        """Return each env's attribute, or what it gives for these arguments if it is a method."""
        calls = {index: (name, arguments, named, self._attributes[index]) for index in indices}
        answers = self._ask("get", calls)
        if not all(answers):
            raise AttributeError(f"the env has no {name}")
        return tuple(each["value"] for each in answers)

    def set_attribute(self, name: str, values: Mapping[int, Any]) -> None:
        """Set an attribute of the envs at these indices, and of any that replace them."""
        for index, value in values.items():
            self._attributes[index][name] = value
        self._ask("get", {index: (name, None, None, self._attributes[index]) for index in values})

    def _ask(self, kind: Kind, requests: Mapping[int, Any]) -> list[Any]:
        bodies = [Encoded(pickle.dumps(each)) for each in requests.values()]
        answers = self._send([kind] * len(bodies), requests, bodies)
        if errors := [each for each in answers if isinstance(each, RolloutError)]:
            raise errors[0]
        return answers

    def _warn_of_doubts(self, indices: Iterable[int]) -> None:
        """Do nothing, since these replies carry no cautions."""

    def _action_for(self, array: Any) -> Encoded:
        return Encoded(dump_value(array))

    def _reset_for(self, index: int, task: Mapping[str, Any]) -> Encoded:
        options = {name: value for name, value in task.items() if name != "seed"}
        return Encoded(pickle.dumps((task["seed"], options or None, self._attributes[index])))

    def _advance(self, transition: Transition, result: StepResult) -> Transition:
        (observation, terminated), steps = result.observation, transition.steps + 1
        truncated = result.truncated or steps >= self._max_steps
        info = self._end(terminated) if terminated or truncated else {}
        reward = result.reward or 0.0
        return Transition(observation, reward, terminated, truncated, info, steps, result)

    def _array_of(self, result: StepResult) -> Any:
        return result.observation[0]
