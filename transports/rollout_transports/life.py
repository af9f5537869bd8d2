"""Whether a launched server is running, for those who hold only its endpoint."""

import asyncio
import copy
from collections.abc import Callable

from .errors import LinkLost, RolloutError


class Life:
    """`replicas` keeps it up to date. That of a server which we did not start is always up."""

    def __init__(self, absence: LinkLost | None = None) -> None:
        self.on_death: list[Callable[[], None]] = []
        self.restarts = True
        self.sees_steps = True
        """Whether we are told of a death under a step, which other processes cannot tell us."""
        self.deaths = 0
        self.early_deaths = 0
        """How many in a row came soon after a start, with no step to account for them."""
        self._absence: RolloutError | None = absence
        self._settled = asyncio.Event()
        if absence is None:
            self._settled.set()

    @property
    def is_up(self) -> bool:
        return self._absence is None

    @property
    def has_ended(self) -> bool:
        return self._settled.is_set() and not self.is_up

    def require_up(self) -> None:
        if self._absence is not None:
            raise copy.copy(self._absence)

    async def settled(self) -> None:
        """Wait until it is up, or has ended for good."""
        while not self._settled.is_set():
            await self._settled.wait()

    async def hand_over(self, *, restarts: bool) -> None:
        """Wait until it is up, for a caller that will not look here again."""
        self.restarts, self.sees_steps = restarts, False
        await self.settled()
        self.require_up()

    def note_up(self) -> None:
        self._absence = None
        self._settled.set()

    def note_down(self, why: LinkLost) -> None:
        self._absence = why
        self._settled.clear()
        self.deaths += 1
        for callback in self.on_death:
            callback()

    def note_ended(self, why: RolloutError) -> None:
        self._absence = why
        self._settled.set()

    def note_death_under_a_step(self) -> None:
        """A policy may kill its server any number of times. Each is paid for by an episode."""
        self.early_deaths = 0

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # in another process nobody would keep it up to date
