"""Gives one step at a time a server to itself, so that what then happens there is its doing."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic

from rollout_transports.link import Link

_POLL = 0.01


class Isolation:
    def __init__(self, links: set[Link]) -> None:
        self.waiting = 0
        """Steps that want the server alone. While there is one, no other request is sent."""
        self._links = links
        self._turn = asyncio.Lock()
        self._over = asyncio.Event()
        self._drained = False
        self._ended = 0.0

    @property
    def last_active(self) -> float:
        return monotonic() if self.waiting else self._ended

    async def over(self) -> None:
        while self.waiting:
            await self._over.wait()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        self.waiting += 1
        self._over.clear()
        try:
            async with self._turn:
                while not self._drained and any(link.busy for link in self._links):
                    await asyncio.sleep(_POLL)
                self._drained = True
                yield
        finally:
            self.waiting -= 1
            if not self.waiting:
                self._drained, self._ended = False, monotonic()
                self._over.set()
