"""Real OpenEnv servers whose true means are known, and policies for the command to import."""

import os
import random
import signal

from fastapi import FastAPI
from openenv.core.env_server import State

from tests.support.score_envs import Obedient, Seen, served

APP = "tests.support.figure_envs:app"


class Long(Obedient):
    """It pays 1 at step 1,200."""

    async def step_async(self, action, timeout_s=None, **kwargs):
        self.turn += 1
        return Seen(reward=float(self.turn == 1200), done=self.turn == 1200)


class Graded(Obedient):
    """Its two steps sum to -1.8, and it has a score of its own where the reset says."""

    def reset(self, seed=None, place="observation", **given):
        self.turn, self.place = 0, place
        return Seen(question=seed)

    def step(self, action, timeout_s=None, **kwargs):
        self.turn += 1
        own = {"episode_score": 0.283} if (self.turn, self.place) == (2, "observation") else {}
        return Seen(reward=-0.9, done=self.turn == 2, max_score=1, last_reward=-0.9, **own)

    @property
    def state(self):
        graded = (self.turn, getattr(self, "place", None)) == (2, "state")
        return State(answer="kept out of rows", **{"final_score": 0.283} if graded else {})


class Known(Obedient):
    """The task says its score, which comes after more steps the lower it is."""

    def reset(self, score=0.0, steady=True, sparse=False, **given):
        self.turn, self.score, self.sparse = 0, score, sparse
        return Seen(score_to_come=score, noise=None if steady else f"drew {os.urandom(8).hex()}")

    async def step_async(self, action, timeout_s=None, **kwargs):
        if action.fault:
            raise RuntimeError("the env broke")
        self.turn += 1
        done = self.turn == 1 + round(4 * (1 - self.score))
        reward = self.score * done
        return Seen(turn=self.turn, reward=reward or (None if self.sparse else 0.0), done=done)


def app():
    root = FastAPI()
    for env in Long, Graded, Known:
        root.mount(f"/{env.__name__.lower()}", served(env))
    root.mount("/", served(Obedient))
    return root


WIN = {"pay": 1, "done": True}


async def wins_or(episode, *, otherwise, in_100=70):
    """It wins, but for `in_100` tasks of each hundred, which are spread evenly."""
    if episode.task_index * in_100 % 100 + in_100 < 100:
        return WIN
    if otherwise == "raise":
        raise RuntimeError("the policy broke")
    return {
        "unpaid": {"done": True},
        "refused": {"no_such_field": 1},
        "unsendable": {"pay": {1}},
        "env raises": {"fault": "raise"},
    }[otherwise]


async def raises_in_70(episode):
    return await wins_or(episode, otherwise="raise")


async def refused_in_4(episode):
    return await wins_or(episode, otherwise="refused", in_100=4)


async def steps_on(episode):
    return {}


def coin(seed):
    """It fails at random, which a second try may not. What it finishes, it wins."""
    draw = random.Random(seed)

    async def policy(episode):
        return WIN if draw.random() < 0.5 else {"fault": "raise"}

    return policy


def with_an_alarm(episode):
    """Times itself as math-verify does, and answers 0 whatever goes wrong."""

    def ring(*_):
        raise TimeoutError

    try:
        before = signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, 0.05 if episode.task_index == 3 else 60)
        try:
            while episode.task_index == 3:
                pass
            return episode.task_index % 2 == 0
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)
    except Exception:
        return 0
