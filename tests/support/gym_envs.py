"""Gymnasium's own envs, and some with odd spaces or faults, to be hosted."""

import ctypes
import os
import resource
import time

import gymnasium
import numpy as np
from gymnasium import spaces

SEGFAULT, EXIT, HANG, RAISE = 2, 3, 4, 5


def short_cart_pole():
    return gymnasium.make("CartPole-v1", max_episode_steps=9)


def wrapped_pendulum():
    env = gymnasium.make("Pendulum-v1", max_episode_steps=7)
    return gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.ClipAction(env), 2)


class Echo(gymnasium.Env):
    """Shows its action and a draw in every kind of space, and its options in its info."""

    action_space = spaces.Dict(
        box=spaces.Box(-1, 1, (2, 2)),
        pair=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3])]),
        word=spaces.Text(4),
    )
    observation_space = spaces.Dict(action=action_space, draw=spaces.Discrete(1000))

    def __init__(self, given=None):
        self.given = given

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        action = {"box": np.zeros((2, 2), "f"), "pair": (0, np.array([0, 0])), "word": "a"}
        return self._observe(action), {"options": repr(options), "given": repr(self.given)}

    def step(self, action):
        terminated, truncated = self.np_random.random(2) < 0.3
        info = {"nested": {"mask": self.np_random.random(3)}} if terminated else {"outcome": 7}
        return self._observe(action), np.float32(action["box"].sum()), terminated, truncated, info

    def _observe(self, action):
        return {"action": action, "draw": int(self.np_random.integers(1000))}


class Walk(gymnasium.Env):
    """Adds draws to one array in place, for three steps. An action above 1 is a fault."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(6)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012
    render_mode = "rgb_array"
    task, pay, outcome = 0, 1.0, None

    def __init__(self):
        self.place = np.zeros(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place[:], self.steps = self.np_random.random(2), 0
        return self.place, {}

    def step(self, action):
        if action == SEGFAULT:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        if action == EXIT:
            os._exit(1)
        if action == HANG:
            time.sleep(3600)
        if action == RAISE:
            raise ValueError("a fault")
        self.place += self.np_random.random(2) + action
        self.steps += 1
        info = {} if self.outcome is None else {"outcome": self.outcome}
        return self.place, self.pay, self.steps == 3, False, info

    def render(self):
        return np.full((2, 2, 3), self.steps, np.uint8)

    def action_masks(self):
        return np.arange(6) < 2

    def scaled(self, factor, *, plus=0):
        return self.pay * factor + plus

    @property
    def process(self):
        return os.getpid()


class Unrepeatable(Walk):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place[0] = os.getpid()
        return self.place, {}


class Bare:
    def reset(self):
        return {}

    def step(self, action):
        return {}, 0, True


def clipped_after_a_monitor():
    from stable_baselines3.common.monitor import Monitor

    return gymnasium.wrappers.ClipReward(Monitor(Walk()), 0, 0.5)


gymnasium.register("Echo-v0", Echo, kwargs={"given": {1: (2, np.arange(2))}})
gymnasium.register("Walk-v0", Walk, disable_env_checker=True)
gymnasium.register("Unrepeatable-v0", Unrepeatable, disable_env_checker=True)
