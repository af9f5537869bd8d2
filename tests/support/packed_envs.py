"""Envs for the tests of packing that need no library, and so are quick to host."""

import asyncio
import contextvars
import ctypes
import os
import random
import signal
import threading
import time
import uuid
import weakref
from pathlib import Path

MODULE_RNG = random.Random()
FIXED_RNG = random.Random(7)
SECRET = contextvars.ContextVar("secret", default=None)
ALIVE = weakref.WeakKeyDictionary()


def note(line):
    if path := os.environ.get("HOSTED_LOG"):
        with open(path, "a") as log:
            log.write(f"{line}\n")


def wait_for(line):
    while line not in Path(os.environ["HOSTED_LOG"]).read_text().splitlines():
        time.sleep(0.005)


class Vault:
    """Its draws show only when a step asks, so the client cannot check a replay against them."""

    def __init__(self):
        self.own, self.itself, self.resets = random.Random(), self, []
        ALIVE[self] = None

    def reset(self, seed=None, do=None):
        if do == "crash":
            ctypes.string_at(0)
        self.resets.append(None)
        self.name, self.steps, self.drawn = uuid.uuid4().hex, 0, [self.draw()]
        note(f"reset {self.name} {self.drawn[0]}")
        return {"name": "hidden"}

    def draw(self):
        generators = random, MODULE_RNG, self.own
        return [each.random() for each in generators] + [random.gauss(), self.own.gauss()]

    def step(self, action: dict):
        self.steps += 1
        self.drawn.append([*self.draw(), FIXED_RNG.random()])
        note(f"step {self.name} {self.steps}")
        seen = {"steps": self.steps}
        match action.get("do"):
            case "crash":
                ctypes.string_at(0)
            case "hang":
                time.sleep(3600)
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "wait":
                wait_for(action["for"])
            case "pad":
                seen |= {"pad": "x" * action["n"], "got": len(action.get("sent", ""))}
            case "tell":
                seen |= {"name": self.name, "drawn": self.drawn}
            case "look":
                seen |= {"pid": os.getpid(), "resets": len(self.resets), "alive": len(ALIVE)}
        return seen, self.drawn[0][0], action.get("last", False)


class DrawsWhenBuilt(Vault):
    def __init__(self):
        super().__init__()
        self.built_with = self.draw()

    def reset(self, seed=None):
        first = super().reset()
        self.drawn.append(self.built_with)
        return first


class CrashesAsItCloses(Vault):
    def close(self):
        ctypes.string_at(0)


class ImportsNumpyLate(Vault):
    def draw(self):
        import numpy as np

        return [*super().draw(), np.random.normal()]


class InContext:
    def reset(self, secret):
        SECRET.set(secret)
        return {"ready": True}

    def step(self, action: dict):
        return {"secret": SECRET.get()}, 0.0, False


class AsyncInContext(InContext):
    async def reset(self, secret):
        return super().reset(secret)

    async def step(self, action: dict):
        await asyncio.sleep(0)
        return super().step(action)


class Quiet:
    def reset(self, seed=None):
        return {"ready": True}

    def step(self, action: dict):
        self.act()
        return {"ready": False}, 1.0, True

    def act(self):
        pass


ONE_OBJECT = Quiet()
STATE, CACHE, PER_THREAD = {}, {}, threading.local()


class Considerate(Quiet):
    """It has all the usual things in common that hold no episode's state."""

    table, calls = None, 0

    def act(self):
        Considerate.table = Considerate.table or [1, 2, 3]
        Considerate.calls += 1
        CACHE[len(CACHE)] = "found"
        CACHE[id(self), time.monotonic()] = mine = {"steps": 0}
        mine["steps"] += 1
        with open("env.log", "a") as log:
            log.write("a step\n")
        Path("scratch.txt").write_text("gone before the step ends")
        Path("scratch.txt").unlink()


class CountsUnseen(Quiet):
    def __init__(self):
        self.problem = 0

    def reset(self, seed=None):
        self.problem = self.problem + 1
        return super().reset()

    def step(self, action: dict):
        return {}, float(self.problem), True


class InGlobal(Quiet):
    def reset(self, seed=None):
        STATE["secret"] = random.random()
        return super().reset()


class InClass(Quiet):
    moves = []  # noqa: RUF012

    def act(self):
        self.moves.append(1)


class InThread(Quiet):
    def __init__(self):
        PER_THREAD.secret = random.random()


class InEnviron(Quiet):
    def act(self):
        os.environ["ANSWER"] = str(random.random())


class ChangesDirectory(Quiet):
    def act(self):
        os.chdir("/")


class LeavesAFile(Quiet):
    def act(self):
        Path("answer.txt").write_text("42")


class FillsItsLog(Quiet):
    def act(self):
        with open("env.log", "ab") as log:
            log.write(b"x" * 400_000)


def own_routes():
    from fastapi import FastAPI

    app = FastAPI()
    app.post("/reset")(lambda: {"observation": {}, "reward": None, "done": False})
    app.post("/step")(lambda: {"observation": {}, "reward": 1, "done": True})
    return app


def nothing(episode):
    return {}
