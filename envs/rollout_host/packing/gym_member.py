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

    A reset's body is `(seed, options, attributes, continues)`. If it continues from an episode that
    this env has not played, the answer is empty, and the client replays that episode first.
    The body of a `get` is `(name, call, attributes)`, where `call` is `None` or the arguments and
    the keywords. With no name it only sets the attributes.
    """

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self._env: Any = None
        self._was_reset = False
        self._last_change = 0

    def reset(
        self, body: bytes, is_first: bool, number: int | None, start: bytes | None
    ) -> tuple[bytes, bytes]:
        seed, options, attributes, continues = pickle.loads(body)
        if continues and not (start or self._was_reset):
            return gym_frames.dump_answer({}), b""
        self._prepare(seed, attributes)
        env, generators, self._was_reset = self._env, self._shared.generators, True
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
        if body[0] == gym_frames.WITH_ATTRIBUTES:
            body, attributes = pickle.loads(body[1:])
            self._prepare(None, attributes)
        if type(action := gym_frames.load_value(body)) is np.ndarray:
            action = action.copy()  # which the env may change
        return gym_frames.dump_result(*self._env.step(action))

    def answer(self, kind: str, body: bytes) -> bytes:
        if kind == "state":
            return gym_frames.dump_answer(self._describe())
        name, call, attributes = pickle.loads(body)
        self._prepare(None, attributes)
        try:
            found = name and self._env.get_wrapper_attr(name)
        except AttributeError:
            return gym_frames.dump_answer({})
        if callable(found):
            if call is None:
                return gym_frames.dump_answer({"is_method": True})
            found = found(*call[0], **call[1])
        return gym_frames.dump_answer({"value": found})

    def close(self) -> None:
        if self._env is not None:
            self._states.switch_to(self._random)
            with suppress(Exception):
                self._env.close()

    def _describe(self) -> dict[str, Any]:
        """Return the env's spaces and the like. One that is no Gymnasium env has none."""
        built = self._process.env
        env = built.env if isinstance(built, PlainEnv) else None
        env = env if hasattr(env, "get_wrapper_attr") else None
        return {name: getattr(env, name, None) for name in gym_frames.DESCRIPTION}

    def _prepare(self, seed: int | None, attributes: gym_frames.Attributes) -> None:
        """Build the env if there is none, and set the attributes that it has not yet been given."""
        self._states.switch_to(self._random)
        if self._env is None:
            process, generators = self._process, self._shared.generators
            assert process.env is not None and process.factory is not None
            with generators.only_for(self._states.common):
                generators.begin(seed)
                self._env = process.factory.another_like(process.env, process.loop).env
        for name, (change, value) in sorted(attributes.items(), key=lambda each: each[1][0]):
            if change > self._last_change:
                self._last_change = change
                self._env.set_wrapper_attr(name, pickle.loads(value))


def _state_of(generator: Any) -> Any:
    """Return the state of a NumPy `Generator`, which is slow to pickle, or any other as it is."""
    return generator.bit_generator.state if type(generator) is np.random.Generator else generator


def _generator_with(state: Any) -> Any:
    if type(state) is not dict:
        return state
    bits = getattr(np.random, state["bit_generator"])()
    bits.state = state
    return np.random.Generator(bits)
