"""The engine of runs and sweeps, as a local engine in each actor."""

import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from weakref import WeakValueDictionary

from ..agents.client import with_key
from ..agents.options import ModelOptions
from ..episodes.player import Job
from ..pool.stats import Counters, PoolStats
from ..pool.targets import open_targets
from ..runs.engine import LocalEngine, Stage
from ..runs.format import Row
from ..runs.plan import CellSpec, EnvSpec, RunPlan
from ..runs.policy_spec import FunctionSpec, ModelSpec, PolicySpec
from . import shares
from .actors import Actors
from .dispatch import Dispatcher

# In an actor, the envs of one plan share an engine, which keeps each model's limit.
_engines: WeakValueDictionary[str, LocalEngine] = WeakValueDictionary()


class RayEngine:
    def __init__(self, actors: Actors, plan: RunPlan) -> None:
        for part in plan.envs:
            if not shares.embedded(part.env.targets):
                shares.require_reachable(part.env.targets, actors)
        limits = (_limit_of(cell.policy) for part in plan.envs for cell in part.cells)
        self._most = min([actors.count, *filter(None, limits)])
        self._actors = actors
        self._id = uuid.uuid4().hex

    @asynccontextmanager
    async def open(self, env: EnvSpec, cells: Sequence[CellSpec]) -> AsyncIterator[Stage]:
        async with AsyncExitStack() as stack:
            endpoints = shares.embedded(env.targets) or await stack.enter_async_context(
                open_targets(env.targets, env.adapter, env.timeouts)
            )
            dealt = shares.deal(env.concurrency, endpoints, self._most)
            sent = replace(env, timeouts=shares.neighbourly(env.timeouts))
            recipes = [
                partial(
                    _open,
                    self._id,
                    replace(sent, targets=list(share.endpoints), concurrency=share.size),
                    [replace(cell, policy=self._share(env, cell, part)) for cell in cells],
                )
                for part, share in enumerate(dealt)
            ]
            services = await stack.enter_async_context(self._actors.open(recipes))
            counters = Counters()
            yield _Stage(Dispatcher(services, [each.size for each in dealt], counters), counters)

    def _share(self, env: EnvSpec, cell: CellSpec, part: int) -> PolicySpec:
        """Names and variables are looked up here, where the user set them."""
        spec = cell.policy
        if isinstance(spec, FunctionSpec):
            policy = spec.load(env.targets[0], env.adapter)
            return FunctionSpec(shares.share_policy(policy, part, self._most))
        limit = shares.portion(spec.concurrency, part, self._most)
        return ModelSpec(
            spec.model,
            with_key(spec.base_url, ModelOptions(**spec.options).api_key_env),
            {**spec.options, "api_key_env": None, "concurrency": limit},
        )


def _limit_of(spec: PolicySpec) -> int | None:
    return spec.concurrency if isinstance(spec, ModelSpec) else shares.limit_of(spec.function)


@dataclass(frozen=True)
class _Stage:
    dispatcher: Dispatcher
    counters: Counters

    async def play(self, cell: str, job: Job) -> Row:
        row: Row = await self.dispatcher.play(cell, job)
        return row

    def stats(self) -> PoolStats:
        return PoolStats(**asdict(self.counters))


@dataclass(frozen=True)
class _StageInActor:
    stage: Stage

    async def play(self, cell: str, job: Job) -> tuple[Row, PoolStats]:
        return await self.stage.play(cell, job), self.stage.stats()


@asynccontextmanager
async def _open(plan: str, env: EnvSpec, cells: list[CellSpec]) -> AsyncIterator[_StageInActor]:
    engine = _engines.setdefault(plan, LocalEngine())
    async with AsyncExitStack() as stack:
        for index, cell in enumerate(cells):
            if isinstance(cell.policy, FunctionSpec):
                policy = await shares.open_policy(stack, cell.policy.function)
                cells[index] = replace(cell, policy=FunctionSpec(policy))
        yield _StageInActor(await stack.enter_async_context(engine.open(env, cells)))
