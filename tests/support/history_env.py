"""Real OpenEnv servers for an env whose every observation depends on its whole history."""

import asyncio
import os
import random
import signal
import sys
import time
import uuid
from typing import Any

from fastapi import FastAPI
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from pydantic import field_validator

from tests.support.history import advance, origin


class HistoryAction(Action):
    add: int = 0
    sleep: float = 0
    fail: str | None = None
    end: str | None = None
    echo: Any = None
    pad: int = 0
    poison: bool = False

    @field_validator("poison")
    @classmethod
    def refuse(cls, value):
        if value:
            raise ValueError("poisoned")  # a custom validator's error ends the session
        return value


class HistoryObservation(Observation):
    chain: str
    total: int
    turn: int
    echo: Any = None
    pad: str = ""
    result: dict[str, Any] = {}  # noqa: RUF012


class HistoryEnv(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    seeded = True
    clock = False

    def __init__(self):
        super().__init__()
        self.instance = uuid.uuid4().hex
        self.chain, self.total, self.turn, self.length = "never reset", 0, 0, 10

    def reset(self, seed=None, episode_id=None, length=10, **kwargs):
        self.chain = origin(seed if self.seeded and seed is not None else random.random())
        self.total, self.turn, self.length = 0, 0, length
        return self._observe(HistoryAction(), None)

    def step(self, action, timeout_s=None, **kwargs):
        self.chain = advance(self.chain, action.add)
        self.total += action.add
        if action.fail is not None:
            raise RuntimeError(action.fail)
        if action.end == "session":
            sys.exit()
        if action.end == "server":
            os.kill(os.getpid(), signal.SIGKILL)
        self.turn += 1
        return self._observe(action, float(int(self.chain[0], 16)))

    async def reset_async(self, seed=None, episode_id=None, length=10, **kwargs):
        return self.reset(seed, length=length)

    async def step_async(self, action, timeout_s=None, **kwargs):
        await asyncio.sleep(action.sleep)
        return self.step(action)

    def _observe(self, action, reward):
        return HistoryObservation(
            chain=self.chain,
            total=self.total,
            turn=self.turn,
            echo=action.echo,
            pad="x" * action.pad,
            result={"ok": True, "at": time.time()} if self.clock else {},
            reward=reward,
            done=self.turn >= self.length,
        )

    @property
    def state(self):
        return State(episode_id=self.instance, step_count=self.turn)


class UnseededEnv(HistoryEnv):
    seeded = False


class ClockEnv(HistoryEnv):
    clock = True


class BrokenEnv(HistoryEnv):
    def __init__(self):
        raise RuntimeError("no GPU")


def env_app(env, slots):
    """The stock app, plus `/active`, which tells tests how many slots are taken."""
    active = 0

    class Counted(env):
        def __init__(self):
            nonlocal active
            super().__init__()
            active += 1

        def close(self):
            nonlocal active
            active -= 1

    app = create_fastapi_app(Counted, HistoryAction, HistoryObservation, max_concurrent_envs=slots)
    app.get("/active")(lambda: active)
    return app


def app():
    """The seeded env at the root, with `SLOTS` slots, and its variants under path prefixes."""
    root = FastAPI()
    root.mount("/unseeded", env_app(UnseededEnv, 1024))
    root.mount("/clock", env_app(ClockEnv, 1024))
    root.mount("/broken", env_app(BrokenEnv, 8))
    for slots in (1, 3, 5, 8, 37):
        root.mount(f"/slots{slots}", env_app(HistoryEnv, slots))
    root.mount("/", env_app(HistoryEnv, int(os.environ.get("SLOTS", 1024))))
    return root
