"""Makes all the sessions of a level overlap once, so that N sessions means N at a time.

Short episodes come and go so fast that 40 sessions can share 37 slots and never be refused. So,
once all have started, none closes until each of the others has been admitted or refused.
"""

import asyncio
from dataclasses import dataclass
from time import monotonic

import anyio

from .level import Level


@dataclass(frozen=True)
class SharedBarrier:
    """Links the barriers of a level that is split among processes.

    Each process sets its `complete`, and whoever split the level then sets every `released`.
    """

    complete: asyncio.Event
    released: asyncio.Event


class Barrier:
    """Holds this process's sessions open until the server has answered them all.

    It holds nothing during a level's ramp, or in a level with an arrival rate.
    """

    def __init__(self, level: Level, started: float, shared: SharedBarrier | None = None) -> None:
        self._unanswered = set() if level.rate else set(level.session_numbers)
        shared = None if level.rate else shared
        self._complete = shared.complete if shared else asyncio.Event()
        self._released = shared.released if shared else self._complete
        self._active_from = started + (level.ramp if level.duration else 0)
        self._answer_timeout = level.script.link.connect_timeout
        self._last_answer = started + level.ramp
        self._deadline = started + level.ramp + level.grace / 2
        if shared:  # other processes must not wait until one of these sessions finishes
            asyncio.get_running_loop().call_later(
                self._active_from - monotonic(), self._release_if_all_answered
            )

    def mark_answered(self, session: int) -> None:
        """Note that the server has admitted or refused this session."""
        if session in self._unanswered:
            self._unanswered.remove(session)
            self._last_answer = max(self._last_answer, monotonic())
        if monotonic() >= self._active_from:
            self._release_if_all_answered()

    def release(self) -> None:
        self._complete.set()

    async def wait_before_closing(self, session: int) -> None:
        """Wait until every session has been answered, or until waiting has timed out."""
        if monotonic() < self._active_from:
            self._unanswered.add(session)  # it will connect again, and needs a new answer
            return
        while self._unanswered and not self._complete.is_set():
            # One session that hangs must not keep all the others idle.
            left = min(self._last_answer + self._answer_timeout, self._deadline) - monotonic()
            if left <= 0:
                break
            with anyio.move_on_after(left):
                await self._complete.wait()
        self.release()
        if not self._released.is_set():
            with anyio.move_on_after(self._deadline - monotonic()):
                await self._released.wait()

    def _release_if_all_answered(self) -> None:
        if not self._unanswered:
            self.release()
