"""Real OpenEnv servers for each way in which published envs declare their tools and actions."""

import random
import uuid
from typing import Annotated, Literal

from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import (
    CallToolAction,
    CallToolObservation,
    ListToolsAction,
    ListToolsObservation,
    Tool,
)
from pydantic import BaseModel, Field, TypeAdapter

from tests.support.named_envs import Loose

sent = {}  # by the reset's `box`, the words that the `send` tool was called with
steps = []  # every action that an env without tools was stepped with


class Finding(BaseModel):
    line: int = Field(ge=1, le=500)
    severity: Literal["low", "high"] = "low"


class Stateless:
    SUPPORTS_CONCURRENT_SESSIONS = True

    @property
    def state(self):
        return State()


class Office(Stateless, MCPEnvironment):
    """Each call that works pays 1, and `report` or `Submit` ends the episode."""

    box = None

    def __init__(self):
        server = FastMCP("office")

        @server.tool
        def send(word: str) -> str:
            """Send a word."""
            sent.setdefault(self.box, []).append(word)
            return f"sent {word}"

        @server.tool
        def lookup() -> str:
            """Ask the database."""
            raise ConnectionRefusedError("the database refused the connection")

        @server.tool
        def report(findings: Annotated[list[Finding], Field(max_length=3)], limit: int = 7) -> str:
            """Hand in the findings."""
            return f"{len(findings)} found"

        super().__init__(server)

    def reset(self, seed=None, box=None, **kwargs):
        self.box = box
        return Loose(brief="Do the work.")

    async def step_async(self, action, timeout_s=None, **kwargs):
        seen = await super().step_async(action, timeout_s, **kwargs)
        if isinstance(seen, CallToolObservation):
            seen.reward, seen.done = float(not seen.error), seen.tool_name == "report"
        return seen

    def _step_impl(self, action, timeout_s=None, **kwargs):
        return Loose(answer=action.answer, reward=5.0, done=True)


class Proxy(Stateless, Environment):
    """No MCP server: it lists a task's tools as a step, and has its own field for a result."""

    scenario = None

    def reset(self, seed=None, scenario=None, **kwargs):
        self.scenario = scenario
        return Loose(tools=["not", "a", "listing"])

    def step(self, action, timeout_s=None, **kwargs):
        if isinstance(action, CallToolAction):
            return Loose(tool_name=action.tool_name, tool_result="found it", reward=1.0, done=True)
        names = [f"search_{self.scenario}"] if self.scenario else []
        return ListToolsObservation(
            tools=[Tool(name=name, description="", input_schema={}) for name in names]
        )


class OwnCall(CallToolAction):
    """The server lets `list_tools` through only for `CallToolAction` itself."""


class Submit(Action):
    type: Literal["submit"] = "submit"
    answer: str


class Move(Action):
    """Walk."""

    kind: Literal["move"] = "move"
    steps: int = Field(ge=1, le=3)


class Flag(Action):
    kind: Literal["flag"] = "flag"
    finding: Finding


class Stop(Action):
    kind: Literal["stop"] = "stop"


def union(members, by):
    models = TypeAdapter(Annotated[members, Field(discriminator=by)])

    class Either(Action):
        model_validate = staticmethod(models.validate_python)
        model_json_schema = staticmethod(models.json_schema)

    return Either


class Walk(Stateless, Environment):
    def reset(self, seed=None, **kwargs):
        return Loose(did=None)

    def step(self, action, timeout_s=None, **kwargs):
        steps.append(did := action.model_dump(exclude={"metadata"}))
        return Loose(did=did, reward=1.0, done=isinstance(action, Stop))


def growing(item):
    class Growing(Stateless, Environment):
        def reset(self, seed=None, **kwargs):
            self.items, self.seed = [], seed
            return Loose(seed=seed, notes=self.items)

        def step(self, action, timeout_s=None, **kwargs):
            self.items.append({"steps": action.steps, **item()})
            return Loose(seed=self.seed, notes=self.items, reward=1.0)

    return Growing


def app():
    root = FastAPI()
    root.get("/health")(lambda: {"status": "healthy"})
    root.get("/sent")(lambda: sent)
    root.get("/steps")(lambda: steps)
    for name, (env, action) in {
        "stock": (Office, CallToolAction),
        "subclass": (Office, OwnCall),
        "bare": (Office, Action),
        "mixed": (Office, union(ListToolsAction | CallToolAction | Submit, "type")),
        "uncallable": (Office, Submit),
        "proxy": (Proxy, union(ListToolsAction | CallToolAction, "type")),
        "union": (Walk, union(Move | Flag | Stop, "kind")),
        "plain": (Walk, Move),
        "bare_plain": (Walk, Action),
        "ids": (growing(lambda: {"id": uuid.uuid4().hex[:8]}), Move),
        "dice": (growing(lambda: {"id": str(uuid.uuid4()), "roll": random.random()}), Move),
    }.items():
        root.mount(f"/{name}", create_fastapi_app(env, action, Loose, max_concurrent_envs=64))
    return root
