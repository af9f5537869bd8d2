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
        # One session that hangs must not keep all the others idle.
        self._closes = (
            started + level.ramp + min(level.script.link.connect_timeout, level.grace / 2)
        )

    def answer(self, session: int) -> None:
        self._awaited.discard(session)
        if not self._awaited:
            self._complete.set()

    def dismiss(self) -> None:
        self._complete.set()

    async def before_leaving(self, session: int) -> None:
        if self._complete.is_set():
            return
        if monotonic() < self._opens:
            self._awaited.add(session)
            return
        with anyio.move_on_after(self._closes - monotonic()):
            await self._complete.wait()
        self.dismiss()
