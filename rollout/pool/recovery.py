"""The ladder that a request climbs when its link drops: attach, replay, or report the loss."""

from time import monotonic

from rollout_transports.errors import (
    ConnectFailed,
    EnvError,
    EpisodeLost,
    LinkLost,
    RolloutError,
)
from rollout_transports.events import log
from rollout_transports.link import Answer, Link
from rollout_transports.messages import Kind, StepResult

from .context import PoolContext
from .hosts import Host
from .journal import Journal
from .lease import Lease
from .settings import backoff_of

# Past either of these, the action is more likely the cause than a victim.
_MOST_DROPS = 5
MOST_DEATHS = 2
_DEATHS = "_server_deaths"  # on the error, but no part of its public face
_SHUTDOWN_CODES = (1001, 1012)


def server_deaths(error: BaseException | None) -> int:
    """How often the server died under a lost episode's last step, so restarts can keep count."""
    deaths: int = getattr(error, _DEATHS, 0)
    return deaths


class Recovery:
    """Gets one request answered by an env instance that agrees with the whole episode so far."""

    def __init__(
        self,
        context: PoolContext,
        lease: Lease,
        journal: Journal,
        kind: Kind,
        body: bytes,
        session: int,
    ) -> None:
        self._context = context
        self._lease = lease
        self._journal = journal
        self._kind = kind
        self._body = body
        self._session = session
        self._drops: list[tuple[Host, int]] = []
        self._in_step = bool(journal)  # the server's env still stands where the journal ends
        self._cause = "the link dropped"
        self._deadline = monotonic() + context.settings.retry.deadline

    async def run(self, drop: LinkLost | None) -> tuple[Answer, bytes]:
        """`drop` is how the first send ended, or `None` if the link was dead before it."""
        if slot := self._lease.slot:
            self._cause = slot.link.error.message if slot.link.error else self._cause
            self._log("link_lost", reason=self._cause, step=len(self._journal))
        try:
            if drop:
                await self._note(drop)
            return await backoff_of(self._context.settings.retry).retry(
                self._attempt,
                when=lambda error: isinstance(error, LinkLost),
                failed=drop,
                until=lambda: self._deadline,
            )
        except Exception as error:  # whatever it is, the caller is waiting for an answer
            failure = self._explain(error)
        if isinstance(failure, EpisodeLost):
            vars(failure)[_DEATHS] = await self._deaths()
        return failure, b""

    async def _attempt(self) -> tuple[Answer, bytes]:
        link = await self._reattach() or await self._replay()
        sent = link.error is None
        outcome, raw = await link.exchange(self._kind, self._body)
        if isinstance(outcome, LinkLost):
            if sent:
                await self._note(outcome)
            raise outcome
        return outcome, raw

    async def _reattach(self) -> Link | None:
        link = await self._lease.reattach() if self._in_step else None
        if link:
            self._context.counters.reconnects += 1
            self._context.counters.reattaches += 1
            self._log("reattached")
        return link

    async def _replay(self) -> Link:
        if self._journal and not self._context.settings.replay:
            raise self._lost("replay is off for this env; reset to start again")
        self._in_step = False
        # Queueing and replaying are not failing, so the retry deadline moves with them.
        left = self._deadline - monotonic()
        link = (await self._lease.renew()).link
        self._deadline = monotonic() + left
        self._context.counters.reconnects += 1
        for index, (kind, body) in enumerate(self._journal.requests()):
            outcome, raw = await link.exchange(kind, body)
            if not isinstance(outcome, StepResult | EnvError):
                assert isinstance(outcome, RolloutError)
                raise outcome
            self._deadline = monotonic() + left
            if field := self._journal.difference(index, outcome, raw):
                raise self._lost(
                    f"the replay differed at step {index} in {field[:200]!r}; seed the env, or "
                    "declare the field volatile if it is only a clock or an id",
                    step=index,
                    field=field,
                )
        if self._journal:
            self._in_step = True
            self._context.counters.replays += 1
            self._log("replayed", steps=len(self._journal) - 1)
        return link

    async def _note(self, drop: LinkLost) -> None:
        """Decide whether a step that was on its way may be sent again."""
        if self._kind != "step" or not drop.sent:
            return
        self._in_step = False
        if drop.close_code not in _SHUTDOWN_CODES:
            assert self._lease.slot is not None
            host = self._lease.slot.host
            self._drops.append((host, host.outages))
        if self._context.settings.links.transport == "http":
            raise self._lost("over HTTP a step whose fate is unknown is never resent; reset")
        drops = len(self._drops)
        if drops >= _MOST_DROPS or (drops >= MOST_DEATHS and await self._deaths() >= MOST_DEATHS):
            raise self._lost(
                f"the session ended each of the {drops} times that this action was sent; it, or "
                "one sent beside it, may be crashing the env, so read the server's log",
                restartable=False,
            )

    async def _deaths(self) -> int:
        deaths = [
            host.outages > outages or not await host.connector.is_up()
            for host, outages in self._drops
        ]
        # Cuts that came before one and the same outage are not each a death.
        return len({drop for drop, died in zip(self._drops, deaths, strict=True) if died})

    def _explain(self, error: Exception) -> RolloutError:
        if isinstance(error, EpisodeLost):
            return error
        if self._journal or not isinstance(error, RolloutError):
            lost = self._lost(f"it could not be resumed: {getattr(error, 'message', repr(error))}")
            lost.__cause__ = error
            return lost
        if isinstance(error, LinkLost):
            return ConnectFailed(
                f"every try at a {self._kind} failed: {error.message}; read the server's log",
                endpoint=error.endpoint,
            )
        return error

    def _lost(
        self,
        why: str,
        *,
        step: int | None = None,
        field: str | None = None,
        restartable: bool = True,
    ) -> EpisodeLost:
        pending = len(self._journal)
        return EpisodeLost(
            f"episode lost before step {pending} was answered: {self._cause}, and {why}",
            step=pending if step is None else step,
            field=field,
            restartable=restartable,
            endpoint=self._lease.url,
        )

    def _log(self, event: str, **facts: object) -> None:
        log(endpoint=self._lease.url, session=self._session).info(event, **facts)
