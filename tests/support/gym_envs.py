"""Gymnasium's own envs, to be hosted."""

import gymnasium


def short_cart_pole():
    return gymnasium.make("CartPole-v1", max_episode_steps=9)
