"""Registers `Pixels-v0`, whose frames are as large as Atari's and cost little to make."""

import gymnasium as gym
import numpy as np

SIDE = 84


class Pixels(gym.Env):
    """A dot walks over a random colour and leaves a trail, until it reaches an edge."""

    observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column, *colour = self.np_random.integers(1, SIDE - 1, 5).tolist()
        self.frame = np.tile(np.array(colour, np.uint8), (SIDE, SIDE, 1))
        return self.frame.copy(), {}

    def step(self, action):
        down, right = ((1, 0), (-1, 0), (0, 1), (0, -1))[action]
        self.row, self.column = self.row + down, self.column + right
        self.frame[self.row, self.column] = 255
        at_edge = not (0 < self.row < SIDE - 1 and 0 < self.column < SIDE - 1)
        return self.frame.copy(), self.row / SIDE, at_edge, False, {}


gym.register("Pixels-v0", entry_point=Pixels, max_episode_steps=100)
