"""openenv envs for the host, in the forms that people publish."""

import random
from contextlib import asynccontextmanager

import numpy as np
from fastapi import Depends, FastAPI, HTTPException
from fastapi.requests import HTTPConnection
from openenv.core.env_server import (
    Action,
    Environment,
    HTTPEnvServer,
    Observation,
    State,
    create_fastapi_app,
)

from tests.support.hosted_apps import guarded, has_token
from tests.support.hosted_envs import Dice

MADE_AT_IMPORT = np.random.default_rng()
loaded = {}


class Move(Action):
    do: str = "draw"


class Seen(Observation):
    seen: dict


class OpenDice(Environment):
    """One slot, as most published envs have."""

    dice = None

    def reset(self, seed=None):
        self.dice = Dice()
        drawn = {"numpy": np.random.random(), "generator": MADE_AT_IMPORT.random()}
        return Seen(seen=self.dice.reset() | drawn | loaded)

    def step(self, action):
        if action.do == "nan":
            return Seen(seen={}, reward=float("nan"), done=True)
        seen, reward, done = self.dice.step(type("Move", (), {"do": action.do, "n": 0}))
        return Seen(seen=seen | {"numpy": np.random.random()}, reward=reward, done=done)

    @property
    def state(self):
        return State(step_count=self.dice.steps if self.dice else 0)

    def list_splits(self):
        return ["test"]

    def num_tasks(self, split):
        return 6


class ManyDice(OpenDice):
    SUPPORTS_CONCURRENT_SESSIONS = True


@asynccontextmanager
async def lifespan(app):
    loaded["model"] = random.choice(["loaded"])
    yield


app = create_fastapi_app(OpenDice, Move, Seen)


def with_start_up():
    made = create_fastapi_app(OpenDice, Move, Seen)
    made.router.lifespan_context = lifespan
    return made


def stock_dice():
    return create_fastapi_app(ManyDice, Move, Seen, max_concurrent_envs=1024)


class Bearer:
    """ASGI middleware that checks sockets alone, and accepts one in order to say why it closes."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        if scope["type"] == "websocket" and not has_token(HTTPConnection(scope)):
            await send({"type": "websocket.accept"})
            await send({"type": "websocket.close", "code": 1008})
        else:
            await self.app(scope, receive, send)


def require_token(connection: HTTPConnection):
    if not has_token(connection):
        raise HTTPException(401)


def by_http_middleware():
    return guarded(stock_dice())


def by_asgi_middleware():
    made = stock_dice()
    made.add_middleware(Bearer)
    return made


def by_wrapping():
    return Bearer(stock_dice())


def by_dependency():
    made = FastAPI(dependencies=[Depends(require_token)])
    HTTPEnvServer(OpenDice, Move, Seen).register_routes(made)
    return made
