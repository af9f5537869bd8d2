"""Envs for the host, which need no openenv and so start quickly."""

import asyncio
import ctypes
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time

from pydantic import BaseModel

MADE_AT_IMPORT = random.Random()
SEEDED_AT_IMPORT = random.Random(7)
HOST = os.getpid()


class Move(BaseModel):
    do: str = "draw"
    n: float = 0


def note(*words):
    """A side effect, which shows how often a step really ran."""
    if path := os.environ.get("HOSTED_LOG"):
        with open(path, "a") as log:
            log.write(" ".join(map(str, words)) + "\n")


class Dice:
    """Random whatever its seed, with a secret that no reply shows until it is asked for."""

    def reset(self, seed=None, hold=None, slow=0):
        time.sleep(slow)
        self.random, self.steps = random.Random(), 0
        self.secret = self.random.getrandbits(48)
        self.held = _HOLD[hold]() if hold else None
        note("reset", self.secret)
        return {"pid": os.getpid(), "global": random.random(), "own": MADE_AT_IMPORT.random()}

    def step(self, action: Move):
        self.steps += 1
        note("step", self.secret, self.steps)
        seen = {"secret": self.secret, "steps": self.steps, "pid": os.getpid()}
        seen |= getattr(self, action.do)(action.n) or {}
        return seen, seen.get("reward", 1.0), action.do == "end" or "reward" in seen

    def state(self):
        return {"steps": self.steps}

    def close(self):
        note("close", os.getpid())

    def draw(self, n):
        return {"draws": [random.random(), self.random.random(), MADE_AT_IMPORT.random()]}

    def race(self, n):
        """Half are won at the first step, and the rest lost at the twentieth."""
        if self.secret % 2 or self.steps == 20:
            return {"reward": float(self.secret % 2)}

    def end(self, n):
        return {"fixed": SEEDED_AT_IMPORT.random(), "host": HOST}

    def sleep(self, n):
        time.sleep(n)

    def spin(self, n):
        ctypes.PyDLL(None).sleep(int(n))  # holds the GIL

    def spawn(self, n):
        return {"child": subprocess.Popen(["sleep", "600"]).pid}

    def write_pid(self, n):
        subprocess.run("echo $$ > pid.txt", shell=True)

    def pad(self, n):
        return {"pad": "x" * int(n)}

    def say(self, n):
        print("the env says \x1b[31mhello")

    def fail(self, n):
        raise KeyError("no such thing")

    def exit(self, n):
        sys.exit(3) if n else os._exit(0)

    def segfault(self, n):
        ctypes.string_at(0)


def _thread():
    thread = threading.Thread(target=threading.Event().wait, daemon=True)
    thread.start()


_HOLD = {
    "socket": socket.socketpair,
    "subprocess": lambda: subprocess.Popen(["sleep", "600"]),
    "thread": _thread,
    "file": tempfile.TemporaryFile,
}


class Reader:
    """Reads on in a file that it keeps open."""

    def reset(self):
        self.file = open(__file__, "rb", buffering=0)  # noqa: SIM115
        return "ready"

    def step(self, size: int):
        return {"text": self.file.read(size).decode()}, None, False


class Ticking:
    """Async, with a task in the background and work on threads."""

    async def reset(self):
        self.ticks = 0
        self.task = asyncio.create_task(self.tick())
        return {"made": await asyncio.to_thread(random.random)}

    async def tick(self):
        while True:
            await asyncio.sleep(0.01)
            self.ticks += 1
            note("tick")

    async def step(self, action):
        return {"observation": {"draw": await asyncio.to_thread(random.random)}, "done": False}


class Broken:
    def __init__(self):
        raise RuntimeError("no licence")

    reset = step = print


def make_dice():
    return Dice()


async def draw(episode):
    return {"do": "draw" if len(episode.steps) < 2 else "end"}


async def race(episode):
    return {"do": "race"}


async def hang(episode):
    return {"do": "sleep", "n": 600}


class Shell:
    def reset(self):
        return {}

    def step(self, command: str):
        said = subprocess.run(command, shell=True, capture_output=True).stdout
        return {"output": said.decode(errors="replace")}, 1.0, True


async def print_variables(episode):
    return {"action": "printenv; cat /proc/$PPID/environ"}


class Scripted:
    """Returns what it is told to, as a tuple if that is a list."""

    def reset(self, returns):
        return tuple(returns) if isinstance(returns, list) else returns

    def step(self, action):
        return self.reset(action["returns"])


class InPlace:
    """Changes one array, which is in every observation and in its info."""

    def reset(self):
        import numpy

        self.cells = numpy.zeros(2)
        return {"board": {"cells": self.cells}}, {"cells": self.cells}

    def step(self, action):
        self.cells += 1
        seen, info = {"board": {"cells": self.cells}}, {"cells": self.cells}
        return seen, 1.0, False, self.cells[0] == 3, info
