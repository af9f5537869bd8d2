"""One session's claim on the pool, and the slot that backs it for now."""

from collections.abc import Container

from rollout_transports.link import Link

from .hosts import Slot
from .lease_queue import LeaseQueue


class Lease:
    __slots__ = ("_queue", "alone", "judged", "slot", "url")

    def __init__(self, queue: LeaseQueue, slot: Slot) -> None:
        self._queue = queue
        self.slot: Slot | None = slot
        self.judged = False
        """Whether the episode is to be scored, so that a failed step's cause must be found."""
        self.alone: Container[int] = ()
        """The numbers of the steps that are suspect from an earlier attempt."""
        self.url = slot.host.url
        """The endpoint that was used last."""

    async def renew(self) -> Slot:
        """Trade the slot for another."""
        self.drop()
        self.slot = slot = await self._queue.replacement()
        self.url = slot.host.url
        return slot

    async def reattach(self) -> Link | None:
        """Get back to the same env instance, if the server has kept it."""
        slot = self.slot
        if slot is None or (link := await slot.host.connector.reattach(slot.link)) is None:
            return None
        slot.link = link
        return link

    def drop(self) -> None:
        slot, self.slot = self.slot, None
        if slot is not None:
            self._queue.supply.discard(slot)

    def release(self) -> None:
        slot, self.slot = self.slot, None
        self._queue.release(slot)
