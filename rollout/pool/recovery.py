"""The ladder that a request climbs when its link drops: resend, attach, replay, or lose it.

A step under which its server died or stalled is a suspect. It is sent again alone, and is the
culprit only if that happens again. So a fatal action costs two deaths, its neighbours nothing.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from time import monotonic

from rollout_transports.errors import (
    ConnectFailed,
    EnvError,
    EpisodeLost,
    LinkLost,
    OutOfMemory,
    RolloutError,
    StepTimeout,
    how_to_set,
    mark,
    marks_of,
)
from rollout_transports.events import log
from rollout_transports.host_connector import HostLink, is_kept
from rollout_transports.link import Answer, Link
from rollout_transports.messages import Kind, StepResult

from .context import PoolContext
from .hosts import Host
from .journal import Journal, calls_tools, differences
from .lease import Lease
from .settings import backoff_of

_MOST_DROPS = 5
_SHUTDOWN_CODES = (1001, 1012)
_ALIKE = 3  # drops after the same long silence, which no run of chance cuts gives


def has_no_cause(outcome: object) -> bool:
    """Whether it is a timeout that may as well be the network's, a neighbour's or our own."""
    return isinstance(outcome, StepTimeout) and bool(marks_of(outcome))


class _Culprit(Exception):
    """Carries the error of a step that has been shown to hang or kill its server."""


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
        self._drops: list[float] = []  # how long the step had waited, each time
        self._suspect = kind == "step" and len(journal) in lease.alone
        self._stalled = self._resending = False
        self._convictions = 0
        self._in_step = bool(journal)  # the server's env still stands where the journal ends
        self._cause = "it is a fork, made by replay" if kind == "replay" else "the link dropped"
        self._deadline = monotonic() + context.settings.retry.deadline

    async def run(self, failed: RolloutError | None, waited: float) -> tuple[Answer, bytes]:
        """`failed` is how the first send ended after `waited` seconds, if one was made."""
        if (slot := self._lease.slot) and slot.link.error:
            self._cause = slot.link.error.message
            self._log("link_lost", reason=self._cause, step=len(self._journal))
        try:
            return await backoff_of(self._context.settings.retry).retry(
                self._attempt,
                when=lambda error: isinstance(error, LinkLost),
                failed=failed and await self._note(failed, waited),
                until=lambda: self._deadline,
            )
        except _Culprit as culprit:
            return culprit.args[0], b""
        except Exception as error:  # whatever it is, the caller is waiting for an answer
            failure = self._explain(error)
        if self._suspect:
            mark(failure, "suspect")
        return failure, b""

    async def _attempt(self) -> tuple[Answer, bytes]:
        slot = self._lease.slot
        live = slot.link if slot and not slot.link.error else None
        link = live or await self._reattach() or await self._replay()
        if self._kind == "replay" or (self._kind == "fork" and not isinstance(link, HostLink)):
            return {}, b""
        async with self._turn(link):
            self._journal.before_reset(link)
            sent, began = link.error is None, monotonic()
            outcome, raw = await link.exchange(self._kind, self._body)
            if not isinstance(outcome, RolloutError):
                return outcome, raw
            if not sent:
                raise LinkLost(outcome.message, endpoint=outcome.endpoint)
            if isinstance(outcome, LinkLost) or (self._lease.judged and has_no_cause(outcome)):
                raise await self._note(outcome, monotonic() - began, alone=self._suspect)
        return outcome, raw

    @asynccontextmanager
    async def _turn(self, link: Link) -> AsyncIterator[None]:
        """Wait until the server may be sent the request: for a suspect, until it is alone there."""
        async with AsyncExitStack() as stack:
            with self._unhurried():
                isolation = self._host().isolation
                await (
                    stack.enter_async_context(isolation.alone())
                    if self._suspect
                    else isolation.over()
                )
            if self._suspect and not self._resending:
                await self._require_life(link)  # the suspect before it may have left it blocked
                link.patient = True
                stack.callback(setattr, link, "patient", False)
            yield

    async def _require_life(self, link: Link) -> None:
        if self._host().connector.settings.transport == "ws":
            await link.exchange("state")  # a link that gets no answer closes
        elif not await self._host().connector.is_up():
            link.abort()

    @contextmanager
    def _unhurried(self) -> Iterator[None]:
        """Queueing and playing are not failing, so the retry deadline moves with them."""
        left = self._deadline - monotonic()
        try:
            yield
        finally:
            self._deadline = monotonic() + left

    def _host(self) -> Host:
        assert self._lease.slot is not None
        return self._lease.slot.host

    async def _reattach(self) -> Link | None:
        link = await self._lease.reattach() if self._in_step or self._resending else None
        if link:
            self._context.counters.reconnects += 1
            self._context.counters.reattaches += 1
            self._log("reattached")
        return link

    def _why_not_replay(self) -> str | None:
        settings = self._context.settings
        original = self._journal.original
        if settings.seeded or (original and original.requests == len(self._journal)):
            return None
        if self._journal.is_twin:
            return "a replay could not be shown to have the hidden state that its twins have"
        if not settings.replay:
            return "replay is off for this env; reset to start again"
        if calls_tools([*self._journal.requests(), (self._kind, self._body)]):
            return (
                "a replay could call its tools twice; reset to start again, or if that does no "
                f"harm, set {how_to_set('resume', 'resume=')} to replay"
            )
        return None

    async def _replay(self) -> Link:
        why = self._why_not_replay()
        if self._journal and why:
            # Starting again would give a policy that hung its env another try.
            raise self._lost(why, restartable=not self._stalled)
        self._in_step = self._resending = False
        with self._unhurried():
            link = (await self._lease.renew()).link
        self._context.counters.reconnects += 1
        self._journal.before_reset(link)
        for index, (kind, body) in enumerate(self._journal.requests()):
            with self._unhurried():
                await self._host().isolation.over()
            left = self._deadline - monotonic()
            outcome, raw = await link.exchange(kind, body)
            if not isinstance(outcome, StepResult | EnvError):
                assert isinstance(outcome, RolloutError)
                raise LinkLost(outcome.message) if has_no_cause(outcome) else outcome
            self._deadline = monotonic() + left
            if field := self._journal.difference(index, outcome, raw):
                raise self._lost(
                    f"the replay differed at step {index} in {field[:200]!r}; seed the env, or "
                    "declare the field volatile if it is only a clock or an id",
                    step=index,
                    field=field,
                )
            await self._compare_with_original(link, index)
        if self._journal:
            self._in_step = True
            self._context.counters.replays += 1
            self._log("replayed", steps=len(self._journal) - 1)
        return link

    async def _compare_with_original(self, link: Link, step: int) -> None:
        """Check the seeds and the files of a fork, once its replay has come to the fork's point."""
        original = self._journal.original
        if original is None or original.files is None or original.requests != step + 1:
            return
        if not isinstance(link, HostLink):
            raise self._lost("its files cannot be checked on a server that is not rollout's host")
        ours = await link.request("fork", b'{"by":"replay"}')
        if original.seeds not in (None, ours.get("seeds")):
            raise self._lost(
                "the replay gave a generator another seed, as one from the clock is; have the env "
                "use the reset's seed, or none",
                step=step,
            )
        if name := next(differences(original.files, ours.get("files") or {}), None):
            raise self._lost(
                f"the replay differed in the file {name[:200]!r}; seed what writes it, or if it is "
                f"only a log, write it to a path that is shared ({how_to_set('share', 'shared=')})",
                step=step,
                field=name,
            )

    async def _note(self, failed: RolloutError, waited: float, *, alone: bool = False) -> LinkLost:
        """The error to try again after. Raises if the request may not be sent again."""
        drop = failed if isinstance(failed, LinkLost) else LinkLost(failed.message, sent=True)
        if self._lease.slot and is_kept(self._lease.slot.link):
            self._resending = True
            if await self._reattach():  # the host will answer a resent request once
                self._deadline += waited
                return drop
            self._resending = False
        if self._kind != "step" or not drop.sent:
            return drop
        self._in_step = False
        if drop.close_code not in _SHUTDOWN_CODES:
            await self._find_cause(failed, waited, alone)
        if self._lease.slot and not self._lease.slot.link.may_replay_steps:
            why = "over HTTP a step whose fate is unknown is never resent; reset"
            raise self._lost(why, restartable=not self._stalled)
        return drop

    async def _find_cause(self, failed: RolloutError, waited: float, alone: bool) -> None:
        self._drops.append(waited)
        self._deadline += waited  # the count of drops bounds these
        marks, timed_out = marks_of(failed), isinstance(failed, StepTimeout)
        assert self._lease.slot is not None
        died = not marks and await self._lease.slot.died_under_a_step()
        self._stalled |= timed_out
        if alone and (died or (timed_out and "asleep" not in marks)):
            self._convict(failed if timed_out else None)
        self._suspect |= died or bool(marks) or len(self._drops) > 1
        latest = self._drops[-_ALIKE:]
        if not (died or marks) and len(latest) == _ALIKE and 1 < max(latest) < 1.15 * min(latest):
            raise self._lost(
                f"it closed {_ALIKE} times after {min(latest):.0f} s of silence while the server "
                "stayed up, which looks like a proxy's idle limit; raise that limit, or set the "
                f"keepalive below it ({how_to_set('keepalive', 'Timeouts(keepalive=)')})",
                restartable=False,
            )
        if len(self._drops) >= _MOST_DROPS:
            raise self._crashing(
                f"the session ended each of the {_MOST_DROPS} times that this action was sent"
            )

    def _convict(self, timeout: RolloutError | None) -> None:
        what = f"the server {'stalled' if timeout else 'died'} when this action was sent alone"
        self._convictions += 1
        if self._context.settings.shared:  # it was alone only in this pool
            if self._convictions > 1:
                raise self._crashing(what)
        elif timeout:
            raise _Culprit(StepTimeout(f"{timeout.message} ({what})", endpoint=self._lease.url))
        elif self._lease.judged:
            crash = f"{what}, so it is crashing the env; read the server's log"
            raise _Culprit(EnvError(crash, code="CRASHED", endpoint=self._lease.url))
        else:
            raise self._crashing(what)

    def _crashing(self, evidence: str) -> EpisodeLost:
        why = f"{evidence}; it may be crashing the env, so read the server's log"
        return self._lost(why, restartable=False)

    def _explain(self, error: Exception) -> RolloutError:
        if isinstance(error, EpisodeLost | OutOfMemory):
            return error
        if isinstance(error, MemoryError):
            return OutOfMemory()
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
