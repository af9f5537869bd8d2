"""Plays one env of a vector env, as Gymnasium's own vector envs would."""

import pickle
from contextlib import suppress
from typing import Any

import numpy as np

from rollout_envs import gym_frames

from ..env_objects import PlainEnv
from .members import Member, Shared


class GymMember(Member):
    """Keeps one env for all its episodes, so a reset with no seed goes on from the last draws.

    A reset's body is `(seed, options, attributes)`. That of a `get` is `(name, arguments, keywords,
    attributes)`, and with no arguments it sets the attribute. `attributes` are all that the user
    has set, for an env that replaces a lost one.
    """

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self._env: Any = None

    def reset(
        self, body: bytes, is_first: bool, number: int | None, start: bytes | None
    ) -> tuple[bytes, bytes]:
        seed, options, attributes = pickle.loads(body)
        if self._env is None:
            self._build(seed, attributes)
        env, generators = self._env, self._shared.generators
        self._states.switch_to(self._random)
        if seed is not None:
            with generators.only_for(self._states.common):
                generators.before_reset(seed)
            start = b""
        elif start:
            own, parts = pickle.loads(start)
            env.np_random = _generator_with(own)
            self._states.write(parts)
        else:
            start = pickle.dumps((_state_of(env.np_random), self._states.read()))
        observation, info = env.reset(seed=seed, options=options)
        return gym_frames.dump_result(observation, 0.0, False, False, info), start

    def step(self, body: bytes) -> bytes:
        self._states.switch_to(self._random)
        if type(action := gym_frames.load_value(body)) is np.ndarray:
            action = action.copy()  # which the env may change
        return gym_frames.dump_result(*self._env.step(action))

    def answer(self, kind: str, body: bytes) -> bytes:
        if kind == "state":
            return gym_frames.dump_answer(self._describe())
        name, arguments, named, attributes = pickle.loads(body)
        if self._env is None:
            self._build(None, attributes)
        self._states.switch_to(self._random)
        if arguments is None:
            self._env.set_wrapper_attr(name, attributes[name])
            return gym_frames.dump_answer({"value": None})
        try:
            found = self._env.get_wrapper_attr(name)
        except AttributeError:
            return gym_frames.dump_answer({})
        value = found(*arguments, **named) if callable(found) else found
        return gym_frames.dump_answer({"value": value})

    def close(self) -> None:
        if self._env is not None:
            self._states.switch_to(self._random)
            with suppress(Exception):
                self._env.close()

    def _describe(self) -> dict[str, Any]:
        """Return the env's spaces and the like. One that is no Gymnasium env has none."""
        built = self._process.env
        env = built.env if isinstance(built, PlainEnv) else None
        found = {name: getattr(env, name, None) for name in gym_frames.DESCRIPTION}
        has_attribute = getattr(env, "has_wrapper_attr", None)
        if has_attribute is None:
            return dict.fromkeys([*found, "has_masks"])
        return found | {"has_masks": has_attribute("action_masks")}

    def _build(self, seed: int | None, attributes: dict[str, Any]) -> None:
        process, generators = self._process, self._shared.generators
        assert process.env is not None and process.factory is not None
        self._states.switch_to(self._random)
        with generators.only_for(self._states.common):
            generators.begin(seed)
            self._env = process.factory.another_like(process.env, process.loop).env
        for name, value in attributes.items():
            self._env.set_wrapper_attr(name, value)


def _state_of(generator: Any) -> Any:
    """Return the state of a NumPy `Generator`, which is slow to pickle, or any other as it is."""
    return generator.bit_generator.state if type(generator) is np.random.Generator else generator


def _generator_with(state: Any) -> Any:
    if type(state) is not dict:
        return state
    bits = getattr(np.random, state["bit_generator"])()
    bits.state = state
    return np.random.Generator(bits)
