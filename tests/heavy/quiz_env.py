"""One colour and three tries to answer it, on real OpenEnv servers that pay in different ways."""

import random

from fastapi import FastAPI
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

from rollout_envs.builtin.cue import ANSWERS

TRIES = 3


class Answer(Action):
    word: str


class Question(Observation):
    cue: str
    won: bool = False
    given: list[str]
    """The reset's arguments, other than the seed."""


class Hidden(Observation):
    text: str = ""


class Quiz(Environment):
    """The right word pays 1 and ends it. A wrong one pays `mark`."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    mark = None
    seeded = True
    broken = False
    tries = 0

    def reset(self, **kwargs):
        raise NotImplementedError("the server prefers reset_async")

    def step(self, action, **kwargs):
        raise NotImplementedError("the server prefers step_async")

    async def reset_async(self, seed=None, episode_id=None, **kwargs):
        cue = random.Random(seed if self.seeded else 0).choice(list(ANSWERS))
        self.question, self.tries = {"cue": cue, "given": sorted(kwargs)}, 0
        return Question(**self.question, done=self.broken)

    async def step_async(self, action, timeout_s=None, **kwargs):
        self.tries += 1
        won = action.word == ANSWERS[self.question["cue"]]
        reward, done = 1.0 if won else self.mark, won or self.tries == TRIES
        return Question(**self.question, won=won, reward=reward, done=done)

    @property
    def state(self):
        return State(tally={"spare": TRIES - self.tries})


class Blank(Quiz):
    async def reset_async(self, seed=None, episode_id=None, **kwargs):
        return Hidden(metadata={"cue": "red"})


def app():
    root = FastAPI()
    for name, traits in {
        "win_only": {},
        "marked": {"mark": 0.6},
        "costly": {"mark": -1.0},
        "copies": {"seeded": False},
        "keyless": {"broken": True},
    }.items():
        env = type(name, (Quiz,), traits)
        root.mount(f"/{name}", create_fastapi_app(env, Answer, Question, max_concurrent_envs=64))
    root.mount("/blank", create_fastapi_app(Blank, Answer, Hidden, max_concurrent_envs=64))
    root.get("/health")(lambda: {"status": "healthy"})
    return root
