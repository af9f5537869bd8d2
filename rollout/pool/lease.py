"""One session's claim on the pool, and the slot that backs it for now."""

from collections.abc import Container

from rollout_transports.host_connector import Deal, HostLink
from rollout_transports.link import Link

from .env_settings import EnvSettings
from .hosts import Slot
from .lease_queue import LeaseQueue


class Lease:
    __slots__ = ("_queue", "alone", "deal", "judged", "on_top", "slot", "url")

    def __init__(self, queue: LeaseQueue, slot: Slot | None, *, on_top: bool = False) -> None:
        self._queue = queue
        self.slot = slot
        self.on_top = on_top
        """Whether it only waits to be cloned, and so does not count against the pool's size."""
        self.judged = False
        """Whether the episode is to be scored, so that a failed step's cause must be found."""
        self.alone: Container[int] = ()
        """The numbers of the steps that are suspect from an earlier attempt."""
        self.deal: Deal | None = None
        """That of the task that it is for. With none, the pool numbers its resets."""
        self.url = (slot.host if slot else queue.supply.hosts[0]).url
        """The endpoint that was used last."""

    async def renew(self) -> Slot:
        """Trade the slot for another."""
        self.drop()
        return self.take(await self._queue.replacement())

    def take(self, slot: Slot) -> Slot:
        self.slot, self.url = slot, slot.host.url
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
        self._queue.parents.pop(self, None)
        self._queue.release(slot, on_top=self.on_top)

    def find_causes(self, alone: Container[int] = (), deal: Deal | None = None) -> None:
        """Have the cause of a failed step found, for a caller that scores the episode."""
        self.judged, self.alone, self.deal = True, alone, deal

    @property
    def is_reused(self) -> bool:
        """Whether an earlier lease had this env. Our host makes a new one unless asked not to."""
        slot = self.slot
        return bool(
            slot and slot.used and (not isinstance(slot.link, HostLink) or slot.link.reuses)
        )

    @property
    def wire(self) -> dict[str, str]:
        """The transport and the shape of the server. It is empty for openenv's own frames."""
        return self.slot.link.wire if self.slot else {}

    def cautions(self, settings: EnvSettings) -> dict[str, str]:
        """Say why the latest episode may not be the one that was meant, by the kind of doubt."""
        if self.slot is None:
            return {}
        cautions = self.slot.link.cautions
        if self.slot.host.connector.one_at_a_time and settings.other_ranks:
            cautions["shared_state"] = (
                "the server keeps one env, and this job has several ranks. Give each rank a server "
                "of its own, with max_sessions=1 on its Endpoint to say so"
            )
        return cautions
