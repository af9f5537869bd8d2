"""Steps Gymnasium envs on a host, with their own arrays and infos in place of JSON."""

import itertools
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from rollout_envs import gym_frames
from rollout_envs.adapters.adapter import Adapter
from rollout_transports.errors import EpisodeLost, RolloutError, UsageError
from rollout_transports.messages import Encoded, Kind, StepResult

from ...options import PlayOptions
from ...pool.channel import ForkPoint
from ...pool.env_settings import EnvSettings
from ...pool.targets import Hosted
from .lockstep import AddInfo, Lockstep, Transition


class GymLockstep(Lockstep):
    """A `Lockstep` whose spaces are the env's. They are `None` if it is no Gymnasium env.

    It starts the host at once, to ask for them.
    """

    def __init__(self, settings: EnvSettings, options: PlayOptions, task: dict[str, Any]) -> None:
        super().__init__(_with_gym_frames(settings), options)
        self._task = task
        self._attributes: list[gym_frames.Attributes] = [{} for _ in self.latest]
        self._changes = itertools.count(1)
        self._changed: set[int] = set()  # the envs whose journals lack their latest attributes
        self._last_episodes: dict[int, ForkPoint] = {}
        self._lost_in_calls: dict[int, EpisodeLost] = {}
        try:
            [found] = _or_raise(self._send(["state"], [0], [Encoded()]))
        except BaseException:
            self.close()
            raise
        self.observation_space = found["observation_space"]
        self.action_space = found["action_space"]
        self.metadata, self.render_mode = dict(found["metadata"] or {}), found["render_mode"]

    def reset_for(self, index: int, seed: int | None, task: Mapping[str, Any]) -> Any:
        options, self._options[index] = self._options[index], None
        if task or self._task:
            task = {**task, **self._task}
            seed = task.pop("seed", seed)
            options = {**task, **(options or {})} if task else options
        self._last_episodes.pop(index, None)
        if seed is None and self.latest[index].has_failed:
            seed = self._new_seed()  # since its own generator may be gone
        elif seed is None:
            with suppress(UsageError):  # there has been no episode
                self._last_episodes[index] = self._channels[index].point()
        continues = index in self._last_episodes
        return Encoded(pickle.dumps((seed, options, self._attributes[index], continues)))

    def split(self, actions: Any) -> list[Any]:
        rows = gym_frames.dump_rows(actions) if self.action_space.shape is not None else None
        return rows or [Encoded(gym_frames.dump_value(each)) for each in super().split(actions)]

    def own_info(self, transition: Transition) -> dict[str, Any]:
        return transition.metadata | transition.info

    def infos(self, transitions: Sequence[Transition], add: AddInfo) -> dict[str, Any]:
        """Merge the envs' own infos as Gymnasium does. Only a failure adds keys of ours."""
        infos: dict[str, Any] = {}
        failures = {}
        for index, (transition, now) in enumerate(zip(transitions, self.latest, strict=True)):
            if transition is not now and transition.reply:
                last = deepcopy(transition.observation)  # which may be read-only
                add(infos, {"final_obs": last, "final_info": transition.metadata}, index)
            if transition.reply and now.reply and now.reply.metadata:
                add(infos, now.reply.metadata, index)
            if transition.info:
                failures[index] = transition.info
        for index, failure in failures.items():
            for key in failure.keys() & infos.keys() - {"lost"}:  # the env may use these names too
                own = infos.pop(key)
                if isinstance(own, np.ndarray):
                    infos[key] = own.astype(object)
            add(infos, failure, index)
        return infos

    def call(
        self, indices: Sequence[int], name: str, arguments: Sequence[Any], named: Mapping[str, Any]
    ) -> list[Any]:
        return [each["value"] for each in self._ask(indices, name, (arguments, named))]

    def get_attribute(self, indices: Sequence[int], name: str) -> list[Any]:
        answers = zip(indices, self._ask(indices, name), strict=True)
        return [it["value"] if "value" in it else self._method(i, name) for i, it in answers]

    def set_attribute(self, name: str, values: Mapping[int, Any]) -> None:
        """Set an attribute of the envs at these indices, and of any that replace them."""
        before, number = self._attributes.copy(), next(self._changes)
        try:
            for index, value in values.items():
                self._attributes[index] = before[index] | {name: (number, pickle.dumps(value))}
            self._ask(list(values), None)
        except BaseException:
            self._attributes = before  # or it would fail every later request too
            raise
        self._changed.update(values)

    def _ask(self, indices: Sequence[int], name: str | None, call: Any = None) -> list[Any]:
        """Send each env a `get`. One whose process is gone is first replaced and reset."""
        bodies = [Encoded(pickle.dumps((name, call, self._attributes[i]))) for i in indices]
        answers = self._send(["get"] * len(bodies), indices, bodies)
        for at, (index, answer) in enumerate(zip(indices, answers, strict=True)):
            has_failed = isinstance(answer, UsageError) and self.latest[index].has_failed
            if isinstance(answer, EpisodeLost):
                self._lost_in_calls[index] = answer
            elif not has_failed:
                continue
            reset = pickle.dumps((self._new_seed(), None, self._attributes[index], False))
            _or_raise(self._send(["reset"], [index], [Encoded(reset)]))
            [answers[at]] = self._send(["get"], [index], [bodies[at]])
        if not all(_or_raise(answers)):
            raise AttributeError(f"the env has no {name}")
        return answers

    def _exchange(self, kinds: list[Kind], indices: list[int], bodies: list[Any]) -> list[Any]:
        results = self._send(kinds, indices, bodies)
        for at in range(kinds.count("step"), len(kinds)):
            if type(results[at]) is dict:
                results[at] = self._reset_replacement(indices[at], bodies[at])
        for at, index in enumerate(indices) if self._lost_in_calls else ():
            if (error := self._lost_in_calls.pop(index, None)) and kinds[at] == "step":
                results[at] = error  # the step went to another episode
        return results

    def _reset_replacement(self, index: int, body: bytes) -> Any:
        """Replay the last episode on an env that has replaced a lost one, and then reset it.

        A reset with no seed goes on from the draws of that episode.
        """
        if last := self._last_episodes.pop(index, None):  # once, in case those draws crash it
            self.pool.thread().call(self._channels[index].start_from, last)
            self._send(["replay"], [index], [None])  # if it fails, the env draws afresh
        anew = Encoded(pickle.dumps((*pickle.loads(body)[:-1], False)))
        return self._send(["reset"], [index], [anew])[0]

    def _steps_for(self, actions: dict[int, Any]) -> list[Any]:
        # Calls are not journalled, so the next step carries the attributes for a replay to set.
        for index in self._changed & actions.keys() if self._changed else ():
            actions[index] = gym_frames.with_attributes(actions[index], self._attributes[index])
            self._changed.remove(index)
        return list(actions.values())

    def _advance(self, transition: Transition, result: StepResult) -> Transition:
        (observation, terminated), steps = result.observation, transition.steps + 1
        truncated = result.truncated or steps >= self._max_steps
        if terminated or truncated:
            self._count_finished()
        reward = result.reward or 0.0
        return Transition(observation, reward, terminated, truncated, {}, steps, result)

    def _array_of(self, result: StepResult) -> Any:
        return result.observation[0]


def _with_gym_frames(settings: EnvSettings) -> EnvSettings:
    options, hosted = settings.options, [it for it in settings.targets if isinstance(it, Hosted)]
    targets = tuple(each.with_settings(real_files=True) for each in hosted)
    is_by_id = all(it.registration for it in targets)
    if is_by_id and options.pack is None and all(it.pack is None for it in targets):
        options = options.replace(pack=True)
    adapter = Adapter(replayable=True)  # the host restores the env's generator for a replay
    frames = gym_frames.GymFrames()
    return replace(settings, options=options, targets=targets, adapter=adapter, gym_frames=frames)


def _or_raise(answers: list[Any]) -> list[Any]:
    if errors := [each for each in answers if isinstance(each, RolloutError)]:
        raise errors[0]
    return answers
