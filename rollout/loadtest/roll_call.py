"""Makes a level's sessions overlap once.

Short episodes come and go so fast that 40 sessions can share 37 slots and never be refused. So,
once all have started, none leaves until each of the others has been admitted or turned away.
"""

import asyncio
from time import monotonic

import anyio

from .level import Level


class RollCall:
    def __init__(self, level: Level, started: float) -> None:
        self._awaited = set() if level.rate else set(level.own_sessions)
        self._complete = asyncio.Event()
        self._opens = started + (level.ramp if level.duration else 0)
        self._patience = level.script.link.connect_timeout
        self._last_answer = started + level.ramp
        self._latest = started + level.ramp + level.grace / 2

    def answer(self, session: int) -> None:
        if session in self._awaited:
            self._awaited.remove(session)
            self._last_answer = max(self._last_answer, monotonic())
        if not self._awaited and self._is_open():
            self.dismiss()

    def dismiss(self) -> None:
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
        self.dismiss()

    def _is_open(self) -> bool:
        return monotonic() >= self._opens
