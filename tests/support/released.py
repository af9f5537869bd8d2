"""The runs that wrote tests/fixtures/released with commit 5f1f9c5. Their names must not change."""

from functools import partial

import rollout
from rollout_envs.builtin.guess import Guess


def halve(episode, bias=0.5):
    seen = episode.observation
    return {"guess": seen["low"] + int((seen["high"] - seen["low"]) * bias)}


def halve_all(episodes):
    return [halve(each) for each in episodes]


class Wrapper:
    def __init__(self, function):
        self.function, self.calls = function, 0

    async def __call__(self, episode):
        self.calls += 1
        return self.function(episode)


def runs():
    """Each directory's name, and the arguments of `rollout.run` for it, less `episodes`."""
    return {
        "batched": {"policy": rollout.batched(halve_all)},
        "wrapper": {"policy": Wrapper(halve)},
        "default": {},
        "builtin_function": {"policy": Guess.policies["random"]},
        "partial": {"policy": partial(halve, bias=0.25), "penalty": -1},
        "unseeded": {"tasks": [{"n": n} for n in range(3)], "samples": 2},
    }
