"""The player of `collect`, as a pool and a player in each actor. Groups are made up here."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from ..episodes.episode import Episode, Policy
from ..episodes.player import Job, Player
from ..pool.context import PoolContext
from ..pool.pool import Pool
from ..pool.stats import PoolStats
from . import shares
from .actors import Actors
from .dispatch import Dispatcher
from .worker import portable


class _RayPlayer(Player):
    dispatcher: Dispatcher

    async def play(self, job: Job) -> Episode:
        episode: Episode = await self.dispatcher.play(job)
        return episode


@asynccontextmanager
async def spread_player(
    actors: Actors, pool: Pool, policy: Policy, options: dict[str, Any]
) -> AsyncIterator[Player]:
    """`pool` is the pattern for the actors' pools, and its stats count their work."""
    player, context = _RayPlayer(pool, policy, **options), pool._context
    endpoints = [host.connector.endpoint for host in pool._opened().supply.hosts]
    if not (own := shares.embedded(pool._targets)):
        shares.require_reachable(pool._targets, actors)
    most = min(actors.count, shares.limit_of(policy) or actors.count)
    dealt = shares.deal(pool.size, own or endpoints, most)
    settings = {each.name: getattr(context, each.name) for each in fields(context)}
    del settings["counters"], settings["tasks"], settings["size"]
    settings["timeouts"] = shares.neighbourly(context.timeouts)
    recipes = [
        partial(_open, share, settings, shares.share_policy(policy, part, len(dealt)), options)
        for part, share in enumerate(dealt)
    ]
    async with actors.open(recipes) as services:
        player.dispatcher = Dispatcher(services, [each.size for each in dealt], context.counters)
        yield player


@dataclass(frozen=True)
class _PlayerInActor:
    player: Player

    async def play(self, job: Job) -> tuple[Episode, PoolStats]:
        episode = await self.player.play(job)
        episode.error = episode.error and portable(episode.error)
        return episode, self.player.pool.stats()


@asynccontextmanager
async def _open(
    share: shares.Share, settings: dict[str, Any], policy: Any, options: dict[str, Any]
) -> AsyncIterator[_PlayerInActor]:
    pool = Pool(share.endpoints, size=share.size)
    pool._context = PoolContext(size=share.size, **settings)
    async with pool, AsyncExitStack() as stack:
        yield _PlayerInActor(Player(pool, await shares.open_policy(stack, policy), **options))
