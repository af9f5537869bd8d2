"""Plays episodes in Ray actors, sending each to an actor that has a free session."""

import asyncio
import uuid
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from rollout_transports.errors import EpisodeLost, PoolTimeout, RolloutError, UsageError
from rollout_transports.events import log
from rollout_transports.open_files import reserving

from ..episodes.backend import Backend, FailedRunner
from ..episodes.episode import Episode, Job
from ..episodes.loop import EpisodeLoop, FirstTraceback, traceback_of
from ..episodes.policy import EnvInfo, opened
from ..episodes.progress import next_keeper
from ..episodes.rules import RAISED_AT, Rules, StoredError, error_text, raised_at
from ..episodes.runner import Player, Runner
from ..episodes.stepwise import StepwiseEpisode
from ..pool.env_settings import EnvSettings
from ..pool.pool import Pool
from ..pool.shared_starts import StartGroup
from ..pool.targets import as_targets
from ..runs.driver import sockets_for
from ..runs.episode_keeper import EpisodeKeeper, Lengths
from ..store.format import Row
from ..store.rows import to_episode, to_row
from . import shares
from .actors import MAX_TRIES, ActorDied, Actors, Service, repeated_death_error
from .remote_sessions import Call, RemoteRunner, play_remotely
from .worker import portable

_Lines = list[tuple[bytes, bool]]
_Play = Callable[[Call], Awaitable[Episode]]

_UNSTORED = ("reused_socket", "wire", "clock", "replay")
_IDLE_TIMEOUT = 2  # short, since an idle socket may hold the slot that another actor waits for


@asynccontextmanager
async def spread_runners(
    actors: Actors, pool: Pool, players: Sequence[Player], plain: bool
) -> AsyncIterator[list[Runner]]:
    """Open a share of `pool` in each actor, and yield a runner for each of the `players`.

    The stats of `pool` count the actors' work. With `plain`, episodes come back as stored rows
    would, which is cheaper than pickling their objects.
    """
    context = pool.lender.context
    env = context.settings
    players = [
        replace(each, is_stateful=True) if shares.has_rate_limits(each.policy) else each
        for each in players
    ]
    sent_policies = (each.policy for each in players if not each.is_stateful)
    max_parts = shares.usable_actors(actors.count, sent_policies)
    try:
        targets = (
            env.targets if env.own_copies else as_targets(await pool.lender.endpoints_to_share())
        )
    except RolloutError as error:
        if any(each.started_here for each in env.targets):
            raise
        # It may turn out to have one env for all, which two actors would mix episodes in.
        targets, max_parts = as_targets([each.derive() for each in context.endpoints]), 1
        log().warning("server_not_reached", error=str(error), then="one actor plays this env")
    pool_shares = shares.divide_pool(env.size, targets, max_parts)
    timeouts = env.timeouts.model_copy(update={"idle": min(env.timeouts.idle, _IDLE_TIMEOUT)})
    shared = len(pool_shares) > 1 and not env.own_copies
    factories = []
    for part, share in enumerate(pool_shares):
        own = replace(
            env, targets=tuple(share.targets), size=share.size, timeouts=timeouts, shared=shared
        )
        sent = [
            each.rules
            if each.is_stateful
            else replace(each, policy=shares.share_policy(each.policy, part, actors.count))
            for each in players
        ]
        factories.append(partial(_open, own, sent, plain))
    async with actors.open(factories) as services, AsyncExitStack() as stack:
        dispatcher = _Dispatcher(services, [share.size for share in pool_shares], context.counters)
        about_env = EnvInfo(pool.adapter, pool.schema, pool)

        async def runner_for(number: int, player: Player) -> Runner:
            if not player.is_stateful:
                return _RayRunner(dispatcher, number, None)
            try:
                opening = opened(player.policy, about_env, player.first_task)
                policy = await stack.enter_async_context(opening)
            except RolloutError as error:  # the other players can still play
                return FailedRunner(error)
            return _RayRunner(dispatcher, number, EpisodeLoop(policy, player.rules))

        yield [await runner_for(number, each) for number, each in enumerate(players)]


@dataclass(frozen=True)
class _RayRunner:
    """The driver's side of one player's runners in the actors."""

    dispatcher: "_Dispatcher"
    player: int
    loop: EpisodeLoop | None
    """The episode loop, if the policy stays in this process."""
    traceback: FirstTraceback = field(default_factory=FirstTraceback)

    async def play(self, job: Job) -> Episode:
        return await self.dispatcher.play(job, partial(self._play_through, job))

    async def _play_through(self, job: Job, call: Call) -> Episode:
        if self.loop is not None:
            return await play_remotely(partial(call, "forward", self.player), self.loop, job)
        if isinstance(keeper := next_keeper.get(), EpisodeKeeper):
            played, unstored, traceback = await self._play_and_keep(call, keeper)
        else:
            played, unstored, traceback = await call("play", self.player, job)
        if traceback:
            self.traceback.show(traceback)
        episode: Episode = to_episode(played) if isinstance(played, Row) else played
        for name, value in unstored.items():
            setattr(episode, name, value)
        return episode

    async def _play_and_keep(self, call: Call, keeper: EpisodeKeeper) -> Any:
        """Store each line that the actor's keeper makes, while its episode waits."""
        key, plan = uuid.uuid4().hex, (keeper.lengths, keeper.is_second_try, keeper.is_kept)
        reply = await call("play_and_keep", key, self.player, keeper.job, *plan)
        while isinstance(reply, list):
            keeper.is_kept = True
            for line in reply:
                keeper.write(*line)
            reply = await call("go_on", key)
        return reply


class _Dispatcher:
    """Picks an actor for each episode, retries if it dies, and adds up the actors' counters."""

    def __init__(
        self, services: Sequence[Service], sizes: list[int], counters: dict[str, int]
    ) -> None:
        self._counters = counters
        self._counted = defaultdict[tuple[Service, int], Counter[str]](Counter)
        self._free: asyncio.Queue[Service] = asyncio.Queue()
        self._played = 0
        self._group_actors: dict[StartGroup, tuple[Service, int, int]] = {}
        self._last_to_finish = services[0]
        for turn in range(max(sizes)):
            for service, size in zip(services, sizes, strict=True):
                if turn < size:
                    self._free.put_nowait(service)

    async def play(self, job: Job, play: _Play) -> Episode:
        service = await self._free.get()
        try:
            if job.start_group is not None:
                return await self._play_in_group(service, play, job, job.start_group)
            return await self._play_with_retries(service, play)
        finally:
            self._free.put_nowait(service)

    async def _play_with_retries(self, service: Service, play: _Play) -> Episode:
        deaths = 0
        while deaths < MAX_TRIES:
            played = self._played
            await service.ready()
            try:
                episode = await self._play_on(service, service.generation, play)
            except ActorDied:
                deaths += 1
            except PoolTimeout:
                if self._played == played:
                    raise
                service = self._last_to_finish  # the server's slots are ours, but in another actor
            else:
                episode.redrawn |= deaths > 0  # the dead actor may have taken steps
                if deaths and episode.requests:  # and what it spent is not known
                    episode.costs.model = episode.cost = None
                return episode
        raise repeated_death_error("during one episode")

    async def _play_in_group(
        self, free: Service, play: _Play, job: Job, group: StartGroup
    ) -> Episode:
        """Play one of a group that shares a start in the actor that holds it, with no retry."""
        await free.ready()
        new_group = free, free.generation, group.count
        service, generation, left = self._group_actors.pop(group, new_group)
        if left > 1:
            self._group_actors[group] = service, generation, left - 1
        with suppress(ActorDied):
            return await self._play_on(service, generation, play)
        lost = EpisodeLost("the actor that held its group's start died", restartable=False)
        episode = Episode(dict(job.task), job.task_index, job.sample, meta=dict(job.meta))
        episode.outcome, episode.error, episode.costs.model = "lost", lost, None
        return episode

    async def _play_on(self, service: Service, generation: int, play: _Play) -> Episode:
        episode = await play(partial(self._call, service, generation))
        self._played, self._last_to_finish = self._played + 1, service
        return episode

    async def _call(self, service: Service, generation: int, method: str, *arguments: Any) -> Any:
        if service.generation != generation:
            raise ActorDied("a Ray actor was restarted")
        result, totals = await service.call(method, *arguments)
        # A reply that was overtaken has lower totals, and subtracting counters ignores those.
        gained = Counter(totals) - self._counted[service, generation]
        self._counted[service, generation] += gained
        for name, count in gained.items():
            self._counters[name] += count
        return result


@dataclass(frozen=True)
class _PoolService:
    """The service in an actor: its pool and runners. Each reply carries the pool's counters."""

    pool: Pool
    runners: list[Runner]
    plain: bool
    kept: dict[str, tuple[Job, StepwiseEpisode[_Lines]]] = field(default_factory=dict)

    async def play(self, player: int, job: Job) -> tuple[Any, dict[str, int]]:
        return self._reply_with(job, await self.runners[player].play(job))

    async def play_and_keep(
        self, key: str, player: int, job: Job, lengths: Lengths, is_second_try: bool, is_kept: bool
    ) -> tuple[Any, dict[str, int]]:
        """Play as far as the first lines that the driver is to store, or else to the end."""
        lines: _Lines = []

        def write(line: bytes, is_first: bool) -> None:
            lines.append((line, is_first))

        async def written() -> None:
            if lines:
                await stepwise.ask(lines.copy())
                lines.clear()

        stepwise, env = StepwiseEpisode[_Lines](), self.pool.context.settings
        self.kept[key] = job, stepwise
        keeper = EpisodeKeeper(job, env, lengths, None, write, is_second_try, is_kept, written)
        await stepwise.start(keeper.play(self.runners[player]))
        return self._next_of(key)

    async def go_on(self, key: str) -> tuple[Any, dict[str, int]]:
        await self.kept[key][1].answer(None)
        return self._next_of(key)

    async def aclose(self) -> None:
        while self.kept:
            await self.kept.popitem()[1][1].aclose()

    def _next_of(self, key: str) -> tuple[Any, dict[str, int]]:
        job, stepwise = self.kept[key]
        if stepwise.result is None:
            return stepwise.question, self.pool.context.counters
        del self.kept[key]
        return self._reply_with(job, stepwise.result)

    def _reply_with(self, job: Job, episode: Episode) -> tuple[Any, dict[str, int]]:
        error = episode.error
        traceback = traceback_of(error) if error and episode.outcome == "policy_error" else None
        if error and not self.plain:
            vars(error)[RAISED_AT] = raised_at(error)
            episode.error = error if portable(error) is error else StoredError(error_text(error))
        played = to_row("", job, episode) if self.plain else episode
        unstored = {name: getattr(episode, name) for name in _UNSTORED}
        return (played, unstored, traceback), self.pool.context.counters

    async def forward(
        self, player: int, method: str, *arguments: Any
    ) -> tuple[Any, dict[str, int]]:
        return await getattr(self.runners[player], method)(*arguments), self.pool.context.counters


@asynccontextmanager
async def _open(
    env: EnvSettings, given: list[Player | Rules], plain: bool
) -> AsyncIterator[_PoolService]:
    """Open an actor's service. A policy that stays with the driver is given as its rules alone."""
    players = [each for each in given if isinstance(each, Player)]
    async with AsyncExitStack() as stack:
        with suppress(UsageError):  # if the limit is too low, a later dial reports it
            stack.enter_context(reserving(sockets_for(env, players)))
        pool = await stack.enter_async_context(Pool.from_settings(env))
        local_runners = iter(await stack.enter_async_context(Backend().runners(pool, players)))
        runners: list[Runner] = [
            next(local_runners)
            if isinstance(each, Player)
            else await stack.enter_async_context(aclosing(RemoteRunner(pool, each)))
            for each in given
        ]
        yield await stack.enter_async_context(aclosing(_PoolService(pool, runners, plain)))
