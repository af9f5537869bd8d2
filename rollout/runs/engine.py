"""Where episodes are played. The driver knows only the two protocols, so this can be elsewhere."""

import copy
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Protocol

import anyio

from rollout_transports.endpoint import derive
from rollout_transports.errors import RolloutError
from rollout_transports.open_files import reserve_files

from ..agents.policy import ModelPolicy
from ..episodes.episode import Policy
from ..episodes.player import Job, Player
from ..pool.pool import Pool
from ..pool.stats import PoolStats
from ..pool.targets import Target, open_targets
from ..testing.relay import FaultRelay
from .format import Row
from .plan import CellSpec, EnvSpec, RunPlan
from .policy_spec import ModelSpec
from .rows import to_row


class Stage(Protocol):
    """One env, open."""

    async def play(self, cell: str, job: Job) -> Row:
        """Called up to `env.concurrency` times at once. Raising stops the cell."""

    def stats(self) -> PoolStats:
        """Also asked after the stage has closed."""


class Engine(Protocol):
    def open(self, env: EnvSpec, cells: Sequence[CellSpec]) -> AbstractAsyncContextManager[Stage]:
        """Called once for each env that is owed episodes. Raising stops all its cells."""


class EngineCluster(Protocol):
    """What a run needs of the `ray=` that it is handed."""

    def _engine(self, plan: RunPlan) -> AbstractAsyncContextManager[Engine]: ...


def make_pool(env: EnvSpec, targets: Sequence[Target]) -> Pool:
    return Pool(
        targets,
        size=env.concurrency,
        adapter=env.adapter,
        resume=env.resume,
        timeouts=env.timeouts,
        transport=env.transport,
        reuse=env.reuse,
    )


class LocalEngine:
    """Plays in this process, with one pool for each env."""

    def __init__(self) -> None:
        self._sockets = 0
        self._limiters: dict[str, anyio.Semaphore] = {}

    @asynccontextmanager
    async def open(self, env: EnvSpec, cells: Sequence[CellSpec]) -> AsyncIterator[Stage]:
        embedded = any(target.url.startswith("builtin:") for target in env.targets)
        self._sockets += env.concurrency * (1 + embedded + 2 * bool(env.chaos))
        self._sockets += sum(
            min(cell.policy.concurrency, env.concurrency)
            for cell in cells
            if isinstance(cell.policy, ModelSpec)
        )
        reserve_files(self._sockets)
        async with AsyncExitStack() as stack:
            targets = await _behind_relays(stack, env) if env.chaos else env.targets
            pool = await stack.enter_async_context(make_pool(env, targets))
            players: dict[str, Player | RolloutError] = {}
            for cell in cells:
                try:
                    policy = await self._open_policy(stack, pool, env, cell)
                except RolloutError as error:
                    players[cell.id] = error
                else:
                    players[cell.id] = Player(
                        pool, policy, max_steps=cell.max_steps, penalty=cell.penalty
                    )
            yield _LocalStage(pool, players)

    async def _open_policy(
        self, stack: AsyncExitStack, pool: Pool, env: EnvSpec, cell: CellSpec
    ) -> Policy:
        spec = cell.policy
        if not isinstance(spec, ModelSpec):
            return spec.load(env.targets[0], env.adapter)
        # The limit is the model's, however many envs and grid points it plays.
        limiter = self._limiters.setdefault(cell.policy_name, anyio.Semaphore(spec.concurrency))
        model = await ModelPolicy.for_pool(
            pool,
            spec.model,
            base_url=spec.base_url,
            task=cell.first_task,
            limiter=limiter,
            **spec.options,
        )
        return await stack.enter_async_context(model)


@dataclass(frozen=True)
class _LocalStage:
    pool: Pool
    players: dict[str, Player | RolloutError]

    async def play(self, cell: str, job: Job) -> Row:
        player = self.players[cell]
        if isinstance(player, RolloutError):
            raise player
        # A policy may write in its task, which other episodes share.
        return to_row(cell, job, await player.play(replace(job, task=copy.deepcopy(job.task))))

    def stats(self) -> PoolStats:
        return self.pool.stats()


async def _behind_relays(stack: AsyncExitStack, env: EnvSpec) -> list[Target]:
    relayed: list[Target] = []
    opening = open_targets(env.targets, env.adapter, env.timeouts)
    for seed, endpoint in enumerate(await stack.enter_async_context(opening)):
        relay = await stack.enter_async_context(FaultRelay(endpoint, rate=env.chaos, seed=seed))
        relayed.append(derive(endpoint, url=relay.url))
    return relayed
