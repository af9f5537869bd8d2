"""Runners that play in the actors. Each episode goes to one with a free session."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from rollout_transports.errors import EpisodeLost, PoolTimeout, RolloutError, UsageError
from rollout_transports.events import log
from rollout_transports.open_files import reserving

from ..episodes.backend import Backend
from ..episodes.episode import Episode, Job
from ..episodes.loop import EpisodeLoop, FirstTraceback, traceback_of
from ..episodes.rules import RAISED_AT, Rules, StoredError, error_text, raised_at
from ..episodes.runner import Player, Runner
from ..pool.context import PoolCounters
from ..pool.env_settings import EnvSettings
from ..pool.pool import Pool
from ..pool.targets import parse_targets
from ..pool.twins import Twins
from ..runs.driver import sockets_for
from ..store.format import Row
from ..store.rows import to_episode, to_row
from . import shares
from .actors import TRIES, ActorDied, Actors, Service, keeps_dying
from .far_sessions import Call, FarRunner, play_far
from .worker import portable

_Play = Callable[[Call], Awaitable[Episode]]

_IDLE = 2  # seconds, since an idle socket may hold the very slot that another actor is waiting for


@asynccontextmanager
async def spread_runners(
    actors: Actors, pool: Pool, players: Sequence[Player], plain: bool
) -> AsyncIterator[list[Runner]]:
    """`pool` is the pattern for the actors' pools, and its stats count their work."""
    context = pool.lender.context
    env = context.settings
    most = shares.most_parts(actors.count, (each.policy for each in players))
    try:
        targets = (
            env.targets if env.own_copies else parse_targets(await pool.lender.endpoints_to_share())
        )
    except RolloutError as error:
        if any(each.started_here for each in env.targets):
            raise
        # It may turn out to have one env for all, which two actors would mix episodes in.
        targets, most = parse_targets([each.derive() for each in context.endpoints]), 1
        log().warning("server_not_reached", error=str(error), then="one actor plays this env")
    dealt = shares.deal(env.size, targets, most)
    timeouts = env.timeouts.model_copy(update={"idle": min(env.timeouts.idle, _IDLE)})
    shared = len(dealt) > 1 and not env.own_copies
    recipes = []
    for part, share in enumerate(dealt):
        own = replace(
            env, targets=tuple(share.targets), size=share.size, timeouts=timeouts, shared=shared
        )
        sent = [
            each.rules
            if each.stays_here
            else replace(each, policy=shares.share_policy(each.policy, part, actors.count))
            for each in players
        ]
        recipes.append(partial(_open, own, sent, plain))
    async with actors.open(recipes) as services:
        dispatcher = _Dispatcher(services, [share.size for share in dealt], context.counters)
        yield [
            _RayRunner(dispatcher, number, EpisodeLoop(p.policy, p.rules) if p.stays_here else None)
            for number, p in enumerate(players)
        ]


@dataclass(frozen=True)
class _RayRunner:
    dispatcher: "_Dispatcher"
    player: int
    loop: EpisodeLoop | None
    """For a policy that stays in this process."""
    traceback: FirstTraceback = field(default_factory=FirstTraceback)

    async def play(self, job: Job) -> Episode:
        return await self.dispatcher.play(job, partial(self._play_by, job))

    async def _play_by(self, job: Job, call: Call) -> Episode:
        if self.loop is not None:
            return await play_far(partial(call, "far", self.player), self.loop, job)
        played, unstored, traceback = await call("play", self.player, job)
        if traceback:
            self.traceback.show(traceback)
        episode: Episode = to_episode(played) if isinstance(played, Row) else played
        for name, value in unstored.items():
            setattr(episode, name, value)
        return episode


class _Dispatcher:
    """Sends an episode again if its actor dies, and adds the actors' stats to `counters`."""

    def __init__(
        self, services: Sequence[Service], sizes: list[int], counters: PoolCounters
    ) -> None:
        self._counters = counters
        self._counted = defaultdict[tuple[Service, int], Counter[str]](Counter)
        self._free: asyncio.Queue[Service] = asyncio.Queue()
        self._played = 0
        self._homes: dict[Twins, tuple[Service, int, int]] = {}
        self._latest = services[0]
        for turn in range(max(sizes)):
            for service, size in zip(services, sizes, strict=True):
                if turn < size:
                    self._free.put_nowait(service)

    async def play(self, job: Job, play: _Play) -> Episode:
        service = await self._free.get()
        try:
            if job.twins is not None:
                return await self._play_twin(service, play, job, job.twins)
            return await self._play_alone(service, play)
        finally:
            self._free.put_nowait(service)

    async def _play_alone(self, service: Service, play: _Play) -> Episode:
        deaths = 0
        while deaths < TRIES:
            played = self._played
            await service.ready()
            try:
                episode = await self._play_on(service, service.life, play)
            except ActorDied:
                deaths += 1
            except PoolTimeout:
                if self._played == played:
                    raise
                service = self._latest  # the server's slots are ours, but in another actor
            else:
                episode.redrawn |= deaths > 0  # how far it had come died with the actor
                return episode
        raise keeps_dying("during one episode")

    async def _play_twin(self, free: Service, play: _Play, job: Job, twins: Twins) -> Episode:
        """A start is in one actor's pool, and is lost if that actor dies."""
        await free.ready()
        service, life, left = self._homes.pop(twins, (free, free.life, twins.count))
        if left > 1:
            self._homes[twins] = service, life, left - 1
        with suppress(ActorDied):
            return await self._play_on(service, life, play)
        lost = EpisodeLost("the actor that held its group's start died", restartable=False)
        episode = Episode(dict(job.task), job.task_index, job.sample, meta=dict(job.meta))
        episode.outcome, episode.error = "lost", lost
        return episode

    async def _play_on(self, service: Service, life: int, play: _Play) -> Episode:
        episode = await play(partial(self._call, service, life))
        self._played, self._latest = self._played + 1, service
        return episode

    async def _call(self, service: Service, life: int, method: str, *arguments: Any) -> Any:
        if service.life != life:
            raise ActorDied("a Ray actor was restarted")
        result, totals = await service.call(method, *arguments)
        # A reply that was overtaken has lower totals, and subtracting counters ignores those.
        gained = Counter(asdict(totals)) - self._counted[service, life]
        self._counted[service, life] += gained
        self._counters.add(gained)
        return result


@dataclass(frozen=True)
class _InActor:
    pool: Pool
    runners: list[Runner]
    plain: bool

    async def play(self, player: int, job: Job) -> tuple[Any, PoolCounters]:
        episode = await self.runners[player].play(job)
        error = episode.error
        traceback = traceback_of(error) if error and episode.outcome == "policy_error" else None
        if error and not self.plain:
            vars(error)[RAISED_AT] = raised_at(error)
            episode.error = error if portable(error) is error else StoredError(error_text(error))
        played = to_row("", job, episode) if self.plain else episode
        unstored = {"reused_socket": episode.reused_socket, "wire": episode.wire}
        return (played, unstored, traceback), self.pool.context.counters

    async def far(self, player: int, method: str, *arguments: Any) -> tuple[Any, PoolCounters]:
        return await getattr(self.runners[player], method)(*arguments), self.pool.context.counters


@asynccontextmanager
async def _open(
    env: EnvSettings, given: list[Player | Rules], plain: bool
) -> AsyncIterator[_InActor]:
    """Rules alone stand for a policy that stays with the caller."""
    players = [each for each in given if isinstance(each, Player)]
    async with AsyncExitStack() as stack:
        with suppress(UsageError):  # past the limit, a dial says so
            stack.enter_context(reserving(sockets_for(env, players)))
        pool = await stack.enter_async_context(Pool.from_settings(env))
        whole = iter(await stack.enter_async_context(Backend().runners(pool, players)))
        runners: list[Runner] = [
            next(whole)
            if isinstance(each, Player)
            else await stack.enter_async_context(aclosing(FarRunner(pool, each)))
            for each in given
        ]
        yield _InActor(pool, runners, plain)
