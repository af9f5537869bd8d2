"""Envs of `world_envs.py` on a stock server, where all sessions share a process and a disk."""

import os

from fastapi import FastAPI
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from pydantic import ConfigDict

from tests.support import world_envs


class AnyAction(Action):
    model_config = ConfigDict(extra="allow")


class AnyObservation(Observation):
    model_config = ConfigDict(extra="allow")


def stock(kind):
    class Stock(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()

        def __init__(self):
            super().__init__()
            self.env = kind()

        def reset(self, seed=None, episode_id=None, **kwargs):
            return AnyObservation(**self.env.reset(seed))

        def step(self, action, timeout_s=None, **kwargs):
            fields, reward, done = self.env.step(action.model_extra)
            return AnyObservation(**fields, reward=reward, done=done)

    return create_fastapi_app(Stock, AnyAction, AnyObservation, max_concurrent_envs=16)


def app():
    os.chdir(os.environ["WORLD_FOLDER"])
    root = FastAPI()
    for name in os.environ["WORLD_NAMES"].split():
        root.mount(f"/{name}", stock(getattr(world_envs, name)))
    root.get("/health")(lambda: {"status": "healthy"})
    return root
