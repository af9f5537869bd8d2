"""The history env as a plain class for the host, and as a server written by hand."""

import mmap
import os
import random
import time
import uuid
from functools import cache
from pathlib import Path

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel

from tests.support.history import advance, origin

LENGTH = 20


class Chain:
    def start(self, seed):
        self.chain, self.turn = origin(seed), 0
        return {"chain": self.chain}

    def play(self, action):
        self.chain, self.turn = advance(self.chain, action["add"]), self.turn + 1
        if action.get("fail"):
            raise RuntimeError(action["fail"])
        if action.get("end"):
            os._exit(1)
        if action.get("sleep"):
            time.sleep(action["sleep"])
        return {"chain": self.chain}, float(int(self.chain[0], 16)), self.turn >= LENGTH


@cache
def table(folder, name):
    """`runners` has the process that ran each step, and `playing` the task of each process."""
    with Path(folder, name).open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("I")


class Ledgered(Chain):
    """It is random whatever the seed, and notes each step that some process has run before."""

    def reset(self, seed, length):
        self.folder, self.task = os.environ["LEDGER"], seed
        table(self.folder, "playing")[os.getpid()] = seed
        return self.start(random.SystemRandom().random()) | {"task": seed}

    def step(self, action: dict):
        place = self.task * LENGTH + action.get("echo", self.turn)
        if earlier := table(self.folder, "runners")[place]:
            with Path(self.folder, "repeats").open("a") as repeats:
                print(earlier, self.task, file=repeats)
        table(self.folder, "runners")[place] = os.getpid()
        return self.play(action)


class Reset(BaseModel):
    seed: int = 0
    length: int = LENGTH


class Step(BaseModel):
    env_id: str
    add: int
    fail: str = ""


def by_hand():
    app, games = FastAPI(), {}
    app.get("/health")(lambda: {"status": "ok"})

    @app.post("/reset")
    async def reset(given: Reset):
        games[name := uuid.uuid4().hex] = game = Chain()
        return {"env_id": name, "observation": game.start(given.seed)}

    @app.post("/step")
    async def step(given: Step):
        if given.env_id not in games:
            raise HTTPException(404, "no such session")
        observation, reward, done = games[given.env_id].play(given.model_dump())
        if done:
            del games[given.env_id]
        return {"observation": observation, "reward": {"value": reward}, "done": done, "info": {}}

    return app
