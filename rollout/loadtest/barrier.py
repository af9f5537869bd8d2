"""Makes a level's sessions overlap once.

Short episodes come and go so fast that 40 sessions can share 37 slots and never be refused. So,
once all have started, none leaves until each of the others has been admitted or turned away.
"""

import asyncio
from dataclasses import dataclass
from time import monotonic

import anyio

from .level import Level


@dataclass(frozen=True)
class SharedBarrier:
    """Joins the barriers of shares: each says when it is `complete`, and waits to be released."""

    complete: asyncio.Event
    released: asyncio.Event


class Barrier:
    def __init__(self, level: Level, started: float, shared: SharedBarrier | None = None) -> None:
        self._awaited = set() if level.rate else set(level.own_sessions)
        shared = None if level.rate else shared
        self._complete = shared.complete if shared else asyncio.Event()
        self._released = shared.released if shared else self._complete
        self._opens = started + (level.ramp if level.duration else 0)
        self._patience = level.script.link.connect_timeout
        self._last_answer = started + level.ramp
        self._latest = started + level.ramp + level.grace / 2
        if shared:  # the others must not wait for one of ours to leave
            asyncio.get_running_loop().call_later(
                self._opens - monotonic(), self._release_if_complete
            )

    def answer(self, session: int) -> None:
        if session in self._awaited:
            self._awaited.remove(session)
            self._last_answer = max(self._last_answer, monotonic())
        if self._is_open():
            self._release_if_complete()

    def release(self) -> None:
        self._complete.set()

    async def before_leaving(self, session: int) -> None:
        if not self._is_open():
            self._awaited.add(session)
            return
        while self._awaited and not self._complete.is_set():
            # One session that hangs must not keep all the others idle.
            left = min(self._last_answer + self._patience, self._latest) - monotonic()
            if left <= 0:
                break
            with anyio.move_on_after(left):
                await self._complete.wait()
        self.release()
        if not self._released.is_set():
            with anyio.move_on_after(self._latest - monotonic()):
                await self._released.wait()

    def _release_if_complete(self) -> None:
        if not self._awaited:
            self.release()

    def _is_open(self) -> bool:
        return monotonic() >= self._opens
