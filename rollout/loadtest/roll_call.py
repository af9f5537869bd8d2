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
class Muster:
    """Joins the roll calls of shares: each says when it is `present`, and waits to be dismissed."""

    present: asyncio.Event
    dismissed: asyncio.Event


class RollCall:
    def __init__(self, level: Level, started: float, muster: Muster | None = None) -> None:
        self._awaited = set() if level.rate else set(level.own_sessions)
        muster = None if level.rate else muster
        self._complete = muster.present if muster else asyncio.Event()
        self._dismissed = muster.dismissed if muster else self._complete
        self._opens = started + (level.ramp if level.duration else 0)
        self._patience = level.script.link.connect_timeout
        self._last_answer = started + level.ramp
        self._latest = started + level.ramp + level.grace / 2
        if muster:  # the others must not wait for one of ours to leave
            asyncio.get_running_loop().call_later(self._opens - monotonic(), self._count_heads)

    def answer(self, session: int) -> None:
        if session in self._awaited:
            self._awaited.remove(session)
            self._last_answer = max(self._last_answer, monotonic())
        if self._is_open():
            self._count_heads()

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
        if not self._dismissed.is_set():
            with anyio.move_on_after(self._latest - monotonic()):
                await self._dismissed.wait()

    def _count_heads(self) -> None:
        if not self._awaited:
            self.dismiss()

    def _is_open(self) -> bool:
        return monotonic() >= self._opens
