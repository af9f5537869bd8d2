"""Real OpenEnv servers with the fields of the named envs, and of envs that `check` must judge."""

import itertools
import os
import random
import time
import uuid
from datetime import UTC, datetime
from typing import Any

from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from pydantic import ConfigDict, create_model, model_validator

from tests.support import history_env
from tests.support.history import advance, origin


class Loose(Observation):
    model_config = ConfigDict(extra="allow")


class LooseState(State):
    model_config = ConfigDict(extra="allow")


class Chained(Environment):
    """`chain` depends on the seed and on every action, so a spliced episode shows."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    chain, turn = "never reset", 0

    def reset(self, seed=None, episode_id=None, **kwargs):
        self.chain, self.turn = origin(seed), 0
        return self.opening(**kwargs)

    def step(self, action, timeout_s=None, **kwargs):
        self.chain = advance(self.chain, getattr(action, self.field))
        self.turn += 1
        return self.answer(action)

    @property
    def state(self):
        return LooseState(episode_id="one", step_count=self.turn, **self.more_state())

    def more_state(self):
        return {}


class KernelAction(Action):
    code: str

    @model_validator(mode="after")
    def no_metadata(self):
        assert "metadata" not in self.model_fields_set
        return self


class Kernel(Chained):
    field = "code"

    def opening(self, task_id="level1/19_ReLU", split="train"):
        self.task_id = task_id
        return Loose(problem=f"Speed up {task_id}.", stage="ready", **self._common())

    def answer(self, action):
        if action.code == "break the GPU":
            return Loose(stage="infrastructure", feedback="no GPU", reward=0, done=True)
        speedup = 1 + random.random()
        return Loose(
            stage="timed",
            feedback="It matches.",
            correct=True,
            speedup=speedup,
            kernel_ms=1 / speedup,
            reward=speedup,
            done=self.turn == 4,
            **self._common(),
        )

    def more_state(self):
        return {"task_id": self.task_id, "level": 1, "best_speedup": 1.5, "history": [{"turn": 1}]}

    def _common(self):
        return {"task_id": self.task_id, "turn": self.turn, "max_turns": 4, "chain": self.chain}


class Benchmark(Chained):
    field = "wait_seconds"

    def __init__(self):
        super().__init__()
        self.where = {"pid": os.getpid(), "session_hash": uuid.uuid4().hex, "host_url": "here"}

    def opening(self):
        return Loose(waited_seconds=0, timestamp=time.time(), chain=self.chain, **self.where)

    def answer(self, action):
        waited = action.wait_seconds
        return Loose(waited_seconds=waited, timestamp=time.time(), chain=self.chain, **self.where)


class InsideVerdict(Loose):
    """Puts `done` and `reward` in the observation and leaves the envelope without them."""

    def model_dump(self, **options):
        fields = super().model_dump(**options)
        return fields | fields.pop("verdict", {})


class CodeFixer(Chained):
    field = "type"

    def reset(self):
        return super().reset()

    def opening(self):
        return Loose(code="x = 1", logs="", test_score=0, total_tests=4, steps=0, chain=self.chain)

    def answer(self, action):
        return InsideVerdict(
            code=action.payload or "x = 1",
            logs="1 more passed",
            test_score=self.turn,
            total_tests=4,
            steps=self.turn,
            chain=self.chain,
            verdict={"done": self.turn == 4, "reward": 0.25},
        )


class Math(Chained):
    field = "answer"

    def opening(self):
        return Loose(question="2 + 2?", chain=self.chain)

    def answer(self, action):
        return InsideVerdict(
            chain=self.chain,
            sent=sorted(action.model_fields_set),
            reward=1.0 if self.turn == 4 else None,
            metadata={"grader": "exact"},
            verdict={"done": self.turn == 4},
        )


class Toolbox(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        server = FastMCP("toolbox")

        @server.tool
        def push(word: str) -> str:
            """Add a word to the chain."""
            self.chain = advance(self.chain, word)
            return self.chain

        @server.tool
        def explode() -> str:
            """Always fails."""
            raise ValueError("it blew up")

        super().__init__(server)

    def reset(self, seed=None, **kwargs):
        self.chain = origin(seed)
        return Loose(chain=self.chain)

    def _step_impl(self, action, timeout_s=None, **kwargs):
        raise NotImplementedError

    @property
    def state(self):
        return State()


def quirky(extra):
    """The history env, with what `extra(env)` returns in each observation's `result`."""

    class Quirky(history_env.HistoryEnv):
        def _observe(self, action, reward):
            observation = super()._observe(action, reward)
            observation.result = extra(self)
            observation.reward = observation.result.pop("reward", reward)
            return observation

    return Quirky


class Shared(history_env.HistoryEnv):
    """Every instance has the same attributes."""

    everyones = {}  # noqa: RUF012

    def __init__(self):
        self.__dict__ = self.everyones
        if not self.everyones:
            super().__init__()


class SharedRandom(Shared):
    everyones = {}  # noqa: RUF012
    seeded = False


class GlobalGenerator(quirky(lambda env: {"draw": env.generator.random()})):
    generator = random.Random()

    def reset(self, seed=None, **kwargs):
        self.generator.seed(seed)
        return super().reset(seed, **kwargs)


class Dirty(history_env.HistoryEnv):
    def reset(self, seed=None, **kwargs):
        total = self.total
        observation = super().reset(seed, **kwargs)
        self.total = total
        return observation


class Fixed(history_env.HistoryEnv):
    def reset(self, seed=None, **kwargs):
        return super().reset(1, **kwargs)


def clocks(env):
    started = time.perf_counter()
    return {
        "events": [{"what": "tick", "at": datetime.now(UTC).isoformat()} for _ in range(2)],
        "info": {"deep": {"er": {"second": int(time.time())}}, "turn": env.turn},
        "t": time.monotonic_ns(),
        "session_id": env.instance,
        "execution_time": time.perf_counter() - started,
    }


def lookalikes(env):
    return {
        "task_id": uuid.uuid4().hex,
        "duration": random.uniform(2, 9),
        "timestamp": time.time() + random.uniform(0, 3600),
        "at": time.time(),
    }


def timed(env):
    started = time.perf_counter()
    sum(range(random.randrange(1000)))
    elapsed = time.perf_counter() - started
    return {"elapsed": elapsed, "reward": 1 - elapsed}


def app():
    def action(**fields):
        return create_model("NamedAction", __base__=Action, **fields)

    root = FastAPI()
    for name, env, action_model in [
        ("kernel", Kernel, KernelAction),
        ("benchmark", Benchmark, action(wait_seconds=(float, 0))),
        ("code_fixer", CodeFixer, action(type=str, payload=(str, ""))),
        ("math", Math, action(answer=str, unit=(Any, None))),
    ]:
        root.mount(f"/{name}", create_fastapi_app(env, action_model, Loose, max_concurrent_envs=64))
    tools = create_fastapi_app(Toolbox, CallToolAction, CallToolObservation, max_concurrent_envs=64)
    root.mount("/tools", tools)
    visits = itertools.count()
    for name, env in {
        "shared": Shared,
        "shared_random": SharedRandom,
        "global_generator": GlobalGenerator,
        "counter": quirky(lambda env: {"visits": next(visits)}),
        "dirty": Dirty,
        "fixed": Fixed,
        "clocks": quirky(clocks),
        "lookalikes": quirky(lookalikes),
        "timed": quirky(timed),
        "coin": quirky(lambda env: {"heads": env.turn > 0 and random.random() < 0.5}),
        "unseeded": history_env.UnseededEnv,
        "clock": history_env.ClockEnv,
        "broken": history_env.BrokenEnv,
        "seeded": history_env.HistoryEnv,
    }.items():
        root.mount(f"/{name}", history_env.env_app(env, 64))
    for slots in (1, 5):
        root.mount(f"/slots{slots}", history_env.env_app(history_env.HistoryEnv, slots))
    root.get("/health")(lambda: {"status": "healthy"})
    return root
