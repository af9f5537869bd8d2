"""Envs of openenv's for the tests of packing."""

from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, MCPEnvironment, Observation, State


class Tally(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        tools, self.total = FastMCP("tally"), 0

        @tools.tool
        def add(number: int) -> int:
            self.total += number
            return self.total

        super().__init__(tools)

    def reset(self, seed=None, **_):
        return Observation()

    def _step_impl(self, action, **_):
        return Observation()

    @property
    def state(self):
        return State()


class Move(Action):
    pass


class OneAtATime(Environment):
    def reset(self, seed=None, **_):
        return Observation()

    def step(self, action: Move, **_):
        return Observation(reward=1, done=True)

    @property
    def state(self):
        return State()
