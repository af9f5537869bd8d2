"""Sends each episode to an actor that has a free session, and again if that actor dies."""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rollout_transports.errors import PoolTimeout

from ..pool.stats import Counters, PoolStats
from .actors import TRIES, ActorDied, Service, keeps_dying


class Dispatcher:
    """A service's `play` returns its result and its pool's stats, which go into `counters`."""

    def __init__(self, services: Sequence[Service], sizes: list[int], counters: Counters) -> None:
        self._counters = counters
        self._counted: dict[tuple[Service, int], dict[str, int]] = {}
        self._free: asyncio.Queue[Service] = asyncio.Queue()
        self._played = 0
        self._latest = services[0]
        for turn in range(max(sizes)):
            for service, size in zip(services, sizes, strict=True):
                if turn < size:
                    self._free.put_nowait(service)

    async def play(self, *arguments: Any) -> Any:
        service = slot = await self._free.get()
        try:
            while True:
                played = self._played
                try:
                    return await self._play_on(service, arguments)
                except PoolTimeout:
                    if self._played == played:
                        raise
                    service = self._latest  # the server's slots are ours, but in another actor
        finally:
            self._free.put_nowait(slot)

    async def _play_on(self, service: Service, arguments: tuple[Any, ...]) -> Any:
        for _ in range(TRIES):
            await service.ready()
            life = service.life
            try:
                result, stats = await service.call("play", *arguments)
            except ActorDied:
                continue
            self._count(service, life, stats)
            self._played, self._latest = self._played + 1, service
            return result
        raise keeps_dying("during one episode")

    def _count(self, service: Service, life: int, stats: PoolStats) -> None:
        known = self._counted.get((service, life)) or asdict(Counters())
        for name, before in known.items():
            known[name] = now = max(before, getattr(stats, name))  # replies overtake each other
            setattr(self._counters, name, getattr(self._counters, name) + now - before)
        self._counted[service, life] = known
