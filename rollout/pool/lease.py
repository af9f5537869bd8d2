"""`Lease`: one session's claim on the pool."""

from collections.abc import Container

from rollout_transports.host_connector import Deal, HostLink
from rollout_transports.link import Link

from .env_settings import EnvSettings
from .lease_queue import LeaseQueue
from .servers import Slot


class Lease:
    """Counts as one of the pool's sessions, and holds a slot, which a recovery can replace."""

    def __init__(self, queue: LeaseQueue, slot: Slot | None, *, is_extra: bool = False) -> None:
        self._queue = queue
        self.slot = slot
        self.is_extra = is_extra
        """Whether it only waits to be cloned, and so does not count against the pool's size."""
        self.is_scored = False
        """Whether the episode is to be scored, so that a failed step's cause must be found."""
        self.alone: Container[int] = ()
        """The numbers of the steps to send alone, since the server died during them before."""
        self.deal: Deal | None = None
        """The position of its task's reset. With `None`, the pool numbers the resets."""
        self.url = (slot.server if slot else queue.supply.servers[0]).url
        """The endpoint that was used last."""

    async def renew(self) -> Slot:
        """Close the slot, and wait for another."""
        self.drop()
        return self.take(await self._queue.replacement())

    def take(self, slot: Slot) -> Slot:
        self.slot, self.url = slot, slot.server.url
        return slot

    async def reattach(self) -> Link | None:
        """Return a new link to the same env instance, or `None` if the server did not keep it."""
        slot = self.slot
        if slot is None or (link := await slot.server.connector.reattach(slot.link)) is None:
            return None
        slot.link = link
        return link

    def drop(self) -> None:
        """Close the slot, but keep the lease."""
        slot, self.slot = self.slot, None
        if slot is not None:
            self._queue.supply.discard(slot)

    def release(self) -> None:
        slot, self.slot = self.slot, None
        self._queue.parents.pop(self, None)
        self._queue.release(slot, is_extra=self.is_extra)

    def diagnose_failures(self, alone: Container[int] = (), deal: Deal | None = None) -> None:
        """Make recovery find the cause of a failed step, for a caller that scores the episode."""
        self.is_scored, self.alone, self.deal = True, alone, deal

    @property
    def is_reused(self) -> bool:
        """Whether an earlier lease had this env instance. On rollout's host that needs `reuse`."""
        slot = self.slot
        return bool(
            slot and slot.used and (not isinstance(slot.link, HostLink) or slot.link.reuses)
        )

    @property
    def wire(self) -> dict[str, str]:
        """The server's transport and message format. It is empty for OpenEnv's own frames."""
        return self.slot.link.wire if self.slot else {}

    def cautions(self, settings: EnvSettings) -> dict[str, str]:
        """Return warnings that the latest episode may not be the intended one, by kind of doubt."""
        if self.slot is None:
            return {}
        cautions = self.slot.link.cautions
        if self.slot.server.connector.one_at_a_time and settings.other_ranks:
            cautions["shared_state"] = (
                "the server keeps one env, and this job has several ranks. Give each rank a server "
                "of its own, with max_sessions=1 on its Endpoint to say so"
            )
        return cautions
