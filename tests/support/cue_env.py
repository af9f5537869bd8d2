"""The embedded cue env on real OpenEnv servers, and an MCP env, for the trainers' tests."""

import asyncio
from collections import Counter
from typing import Literal

from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

from rollout_envs.builtin.cue import Cue, CueAction

active = Counter()


class WordAction(Action):
    word: str


class CueObservation(Observation):
    cue: str
    turns_left: int


class Counted:
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, *args):
        super().__init__(*args)
        active["sessions"] += 1

    def close(self):
        active["sessions"] -= 1

    @property
    def state(self):
        return State()


class CueEnv(Counted, Environment):
    delay = 0
    seeded = True

    def __init__(self):
        super().__init__()
        self.game = Cue()
        self.game.reset({})  # like most envs, it will step without a reset

    def reset(self, **kwargs):
        raise NotImplementedError("the server prefers reset_async")

    def step(self, action, **kwargs):
        raise NotImplementedError("the server prefers step_async")

    async def reset_async(self, seed=None, episode_id=None, **kwargs):
        return await self._answer(self.game.reset({"seed": seed if self.seeded else None}))

    async def step_async(self, action, timeout_s=None, **kwargs):
        if action.word == "crash":
            raise RuntimeError("the env crashed")
        return await self._answer(await self.game.step(CueAction(word=action.word)))

    async def _answer(self, result):
        await asyncio.sleep(self.delay)
        return CueObservation(**result.observation, reward=result.reward, done=result.done)


class SlowEnv(CueEnv):
    delay = 0.5


class UnseededEnv(CueEnv):
    seeded = False


class TallyEnv(Counted, MCPEnvironment):
    """Every call earns the total so far."""

    def __init__(self):
        tools, self.total = FastMCP("tally"), 0

        @tools.tool
        def add(amount: int, sign: Literal["plus", "minus"] = "plus") -> int:
            """Add to the total."""
            self.total += amount if sign == "plus" else -amount
            return self.total

        super().__init__(tools)

    def reset(self, seed=None, episode_id=None, **kwargs):
        self.total = 0
        return Observation()

    async def step_async(self, action, timeout_s=None, **kwargs):
        observation = await super().step_async(action, timeout_s, **kwargs)
        observation.reward = float(self.total)
        return observation

    def _step_impl(self, action, timeout_s=None, **kwargs):
        raise ValueError("only tools")


def app():
    def cue(env, slots=256):
        return create_fastapi_app(env, WordAction, CueObservation, max_concurrent_envs=slots)

    root = FastAPI()
    root.get("/active")(lambda: active["sessions"])
    root.mount("/slots3", cue(CueEnv, 3))
    root.mount("/slow", cue(SlowEnv))
    root.mount("/unseeded", cue(UnseededEnv))
    root.mount(
        "/tally",
        create_fastapi_app(TallyEnv, CallToolAction, CallToolObservation, max_concurrent_envs=64),
    )
    root.mount("/", cue(CueEnv))
    return root
