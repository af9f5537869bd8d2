"""Real OpenEnv servers whose envs pay in different ways, or are choosy about their actions."""

import sys

from fastapi import FastAPI
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from pydantic import ConfigDict, Field

LENGTH = 8


class Move(Action):
    move: int = Field(ge=0, le=3)


class Loose(Observation):
    model_config = ConfigDict(extra="allow")


def served(answer, state=lambda turn: {}):
    """`answer(turn, move)` gives the fields of a step's observation."""

    class Paying(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        turn = 0

        def reset(self, seed=None, **kwargs):
            self.turn = 0
            return Loose()

        def step(self, action, timeout_s=None, **kwargs):
            fields = answer(self.turn + 1, action.move)
            self.turn += 1
            return Loose(**{"done": self.turn == LENGTH, **fields})

        @property
        def state(self):
            return State(**state(self.turn))

    return create_fastapi_app(Paying, Move, Loose, max_concurrent_envs=64)


def refuse():
    raise ValueError("no such move")


def graded():
    def answer(turn, move):
        return {"reward": float(turn == LENGTH), "info": {"final_score": 0.5, "max_score": 1}}

    app, asked = served(answer, lambda turn: {"scores": [turn, 0]}), []
    for path in ("/grade", "/evaluate", "/reset_score", "/score/{task}", "/upgrade"):
        app.get(path)(noting(path, asked))
    app.post("/grader")(noting("/grader", asked))
    app.get("/asked")(lambda: asked)
    return app


def counting():
    steps = []
    app = served(lambda turn, move: steps.append(move) or {})
    app.get("/steps")(lambda: steps)
    return app


def noting(path, asked):
    return lambda: asked.append(path) or {"result": {"score": 0.75}, "turns": LENGTH}


def app():
    root = FastAPI()
    for name, each in {
        "total": served(lambda turn, move: {"reward": turn}, lambda turn: {"total_reward": turn}),
        "graded": graded(),
        "endless": served(lambda turn, move: {"reward": 0, "done": False}),
        "counting": counting(),
        "refusing": served(lambda turn, move: refuse()),
        "tiring": served(lambda turn, move: {"reward": 2} if turn < 7 else sys.exit()),
    }.items():
        root.mount(f"/{name}", each)
    root.get("/health")(lambda: {"status": "healthy"})
    return root
