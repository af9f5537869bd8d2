"""Tracks whether a launched server is running, for code that holds only its endpoint."""

import asyncio
import copy
from collections.abc import Callable

from .errors import LinkLost, RolloutError


class Lifecycle:
    """Whether a server is up, restarting or gone for good. `replicas` keeps it up to date.

    A server that rollout did not start always counts as up.
    """

    def __init__(self, why_down: LinkLost | None = None) -> None:
        self.on_death: list[Callable[[], None]] = []
        """The callbacks to run each time that the server exits."""
        self.restarts = True
        """Whether the server is started again when it exits."""
        self.sees_steps = True
        """Whether a death during a step is reported here, which other processes cannot do."""
        self.deaths = 0
        self.early_deaths = 0
        """How many deaths in a row came soon after a start, with no step to explain them."""
        self._why_down: RolloutError | None = why_down
        self._settled = asyncio.Event()
        if why_down is None:
            self._settled.set()

    @property
    def is_up(self) -> bool:
        return self._why_down is None

    @property
    def has_ended(self) -> bool:
        return self._settled.is_set() and not self.is_up

    def require_up(self) -> None:
        """Raise the error that says why the server is down, if it is."""
        if self._why_down is not None:
            raise copy.copy(self._why_down)

    async def settled(self) -> None:
        """Wait until the server is up, or has ended for good."""
        while not self._settled.is_set():
            await self._settled.wait()

    async def hand_over(self, *, restarts: bool) -> None:
        """Wait until the server is up, for a caller that will not report deaths during steps."""
        self.restarts, self.sees_steps = restarts, False
        await self.settled()
        self.require_up()

    def note_up(self) -> None:
        self._why_down = None
        self._settled.set()

    def note_down(self, why: LinkLost) -> None:
        self._why_down = why
        self._settled.clear()
        self.deaths += 1
        for callback in self.on_death:
            callback()

    def note_ended(self, why: RolloutError) -> None:
        self._why_down = why
        self._settled.set()

    def note_death_during_step(self) -> None:
        """Clear the count of early deaths: a policy may crash its server any number of times."""
        self.early_deaths = 0

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # in another process nobody would keep it up to date
