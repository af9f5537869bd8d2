"""Recovers a request whose link dropped: by resending it, reattaching, or replaying the episode.

If none of those is safe, the episode is lost. A step during which the server died or stalled is a
suspect. It is sent again while no other request is running, and is blamed only if the same happens
again. So a fatal action takes the server down twice, and other episodes are not blamed.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Any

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
from rollout_transports.packs import PackedLink

from .context import PoolContext
from .journal import Journal, calls_tools, differences
from .lease_queue import Lease
from .retries import backoff_of
from .servers import Server

_MAX_DROPS = 5
_SHUTDOWN_CODES = (1001, 1012)
_EQUAL_DROPS = 3  # this many drops after an equally long silence are not chance


def is_unexplained_timeout(outcome: object) -> bool:
    """Return whether it is a timeout that the network, another session or our stall may explain."""
    return isinstance(outcome, StepTimeout) and bool(marks_of(outcome))


def needs_recovery(error: RolloutError, lease: Lease) -> bool:
    """Return whether a request that failed with `error` may be sent again."""
    return isinstance(error, LinkLost) or (lease.is_scored and is_unexplained_timeout(error))


class _FatalStep(Exception):
    """Carries the error of a step that has been shown to hang or kill its server."""


@dataclass(eq=False, repr=False)
class Recovery:
    """Gets one request answered by an env instance that agrees with the whole episode so far."""

    _context: PoolContext
    _lease: Lease
    _journal: Journal
    _kind: Kind
    _body: bytes
    _session: int

    def __post_init__(self) -> None:
        self._waits_before_drops: list[float] = []
        self._suspect = self._kind == "step" and len(self._journal) in self._lease.alone
        self._stalled = self._resending = False
        self._failures_alone = 0
        is_fork = self._kind == "replay"
        self._in_sync = bool(self._journal) and not is_fork  # the env is where the journal ends
        self._cause = "it is a fork, made by replay" if is_fork else "the link dropped"
        self._deadline = monotonic() + self._context.settings.retry.deadline

    async def run(self, failed: RolloutError | None, waited: float) -> tuple[Answer, bytes]:
        """Return the request's reply or error, with the raw reply. Errors are never raised.

        If the request was already sent once, `failed` is its error, which came after `waited`
        seconds.
        """
        if (slot := self._lease.slot) and slot.link.error:
            self._cause = slot.link.error.message
            self._log("link_lost", reason=self._cause, step=len(self._journal))
        try:
            return await backoff_of(self._context.settings.retry).retry(
                self._attempt,
                when=lambda error: isinstance(error, LinkLost),
                failed=failed and await self._on_failure(failed, waited),
                until=lambda: self._deadline,
            )
        except _FatalStep as fatal:
            return fatal.args[0], b""
        except Exception as error:  # the caller is waiting, so every error must reach it
            failure = self._final_error(error)
        if self._suspect:
            mark(failure, "suspect")
        return failure, b""

    async def _attempt(self) -> tuple[Answer, bytes]:
        slot = self._lease.slot
        live = slot.link if slot and not slot.link.error else None
        if self._kind == "replay":
            await self._replay(live)
            return {}, b""
        link = live or await self._reattach() or await self._replay()
        if self._kind == "fork" and not isinstance(link, HostLink):
            return {}, b""
        async with self._permit_to_send(link):
            self._journal.before_reset(link)
            sent, began = link.error is None, monotonic()
            outcome, raw = await link.exchange(self._kind, self._body)
            if not isinstance(outcome, RolloutError):
                return outcome, raw
            if not sent:
                raise LinkLost(outcome.message, endpoint=outcome.endpoint)
            if needs_recovery(outcome, self._lease):
                raise await self._on_failure(outcome, monotonic() - began, alone=self._suspect)
        return outcome, raw

    @asynccontextmanager
    async def _permit_to_send(self, link: Link) -> AsyncIterator[None]:
        """Wait until the request may be sent, which for a suspect is when it is alone."""
        async with AsyncExitStack() as stack:
            with self._deadline_paused():
                isolation = self._server().isolation
                await (
                    stack.enter_async_context(isolation.alone())
                    if self._suspect
                    else isolation.over()
                )
            if self._suspect and not self._resending:
                await self._close_if_unresponsive(link)  # the last suspect may have left it blocked
                link.patient = True
                stack.callback(setattr, link, "patient", False)
            yield

    async def _close_if_unresponsive(self, link: Link) -> None:
        if self._server().connector.settings.transport == "ws":
            await link.exchange("state")  # a link that gets no answer closes
        elif not await self._server().connector.is_up():
            link.abort()

    @contextmanager
    def _deadline_paused(self) -> Iterator[None]:
        """Stop the retry deadline's clock, since waiting for a turn is not failing."""
        left = self._deadline - monotonic()
        try:
            yield
        finally:
            self._deadline = monotonic() + left

    def _server(self) -> Server:
        assert self._lease.slot is not None
        return self._lease.slot.server

    async def _reattach(self) -> Link | None:
        link = await self._lease.reattach() if self._in_sync or self._resending else None
        if link:
            self._context.counters["reconnects"] += 1
            self._context.counters["reattaches"] += 1
            self._log("reattached")
        return link

    def _why_not_replay(self) -> str | None:
        settings = self._context.settings
        evidence = self._journal.evidence
        if self._journal.is_seeded or (evidence and evidence.requests == len(self._journal)):
            return None
        if self._journal.shares_state and self._journal.start is None:
            return "a replay could not be shown to have the hidden state that it shares with a fork"
        if not settings.replay:
            return "replay is off for this env; reset to start again"
        if calls_tools([*self._journal.requests(), (self._kind, self._body)]):
            return (
                "a replay could call its tools twice; reset to start again, or if that does no "
                f"harm, set {how_to_set('resume', 'resume=')} to replay"
            )
        return None

    async def _replay(self, link: Link | None = None) -> Link:
        """Repeat the episode's requests on `link`, or on a new one, and check every reply."""
        why = self._why_not_replay()
        if self._journal and why:
            # Starting again would give a policy that hung its env another try.
            raise self._loss(why, restartable=not self._stalled)
        self._in_sync = self._resending = False
        if link is None:
            with self._deadline_paused():
                link = (await self._lease.renew()).link
            self._context.counters["reconnects"] += 1
        self._journal.before_reset(link)
        for index, (kind, body) in enumerate(self._journal.requests()):
            with self._deadline_paused():
                await self._server().isolation.over()
            left = self._deadline - monotonic()
            outcome, raw = await link.exchange(kind, body)
            if not isinstance(outcome, StepResult | EnvError):
                assert isinstance(outcome, RolloutError)
                self._excuse_neighbour()
                raise LinkLost(outcome.message) if is_unexplained_timeout(outcome) else outcome
            self._deadline = monotonic() + left
            if field := self._journal.difference(index, outcome, raw):
                raise self._loss(
                    f"the replay differed at step {index} in {field[:200]!r}; seed the env, or "
                    "declare the field volatile if it is only a clock or an id",
                    step=index,
                    field=field,
                )
            await self._compare_with_original(link, index)
        if self._journal:
            self._in_sync = True
            self._context.counters["replays"] += 1
            self._log("replayed", steps=len(self._journal) - 1)
        return link

    async def _compare_with_original(self, link: Link, step: int) -> None:
        """Check the seeds and the files of a fork, once its replay has come to the fork's point."""
        evidence = self._journal.evidence
        if evidence is None or evidence.files is None or evidence.requests != step + 1:
            return
        if not isinstance(link, HostLink):
            raise self._loss("its files cannot be checked on a server that is not rollout's host")
        replayed = await link.request("fork", b'{"by":"replay"}')
        if evidence.seeds not in (None, replayed.get("seeds")):
            raise self._loss(
                "the replay gave a generator another seed, as one from the clock is; have the env "
                "use the reset's seed, or none",
                step=step,
            )
        if name := next(differences(evidence.files, replayed.get("files") or {}), None):
            raise self._loss(
                f"the replay differed in the file {name[:200]!r}; seed what writes it, or if it is "
                f"only a log, write it to a path that is shared ({how_to_set('share', 'shared=')})",
                step=step,
                field=name,
            )

    async def _on_failure(
        self, failed: RolloutError, waited: float, *, alone: bool = False
    ) -> LinkLost:
        """Record a failed send, and return the error to retry on. Raise if a retry is unsafe."""
        drop = failed if isinstance(failed, LinkLost) else LinkLost(failed.message, sent=True)
        if self._lease.slot and is_kept(self._lease.slot.link):
            self._resending = True
            if await self._reattach():  # the host will answer a resent request once
                self._deadline += waited
                return drop
            self._resending = False
        self._excuse_neighbour()
        if self._kind != "step" or not drop.sent:
            return drop
        self._in_sync = False
        if drop.close_code not in _SHUTDOWN_CODES:
            await self._find_cause(failed, waited, alone)
        if self._lease.slot and not self._lease.slot.link.may_replay_steps:
            why = "over HTTP a step whose fate is unknown is never resent; reset"
            raise self._loss(why, restartable=not self._stalled)
        return drop

    def _excuse_neighbour(self) -> None:
        """Start the deadline again if another session of the pack was blamed, and so has ended."""
        link = self._lease.slot and self._lease.slot.link
        if isinstance(link, PackedLink) and link.ended_by_neighbour:
            self._deadline = monotonic() + self._context.settings.retry.deadline

    async def _find_cause(self, failed: RolloutError, waited: float, alone: bool) -> None:
        """Decide whether the step is now a suspect. Raise once the evidence is enough to stop."""
        self._waits_before_drops.append(waited)
        self._deadline += waited  # `_MAX_DROPS` bounds these tries
        marks, timed_out = marks_of(failed), isinstance(failed, StepTimeout)
        assert self._lease.slot is not None
        died = not marks and await self._lease.slot.server_has_died()
        self._stalled |= timed_out
        if alone and (died or (timed_out and "client_stalled" not in marks)):
            self._blame_step(failed if timed_out else None)
        self._suspect |= died or bool(marks) or len(self._waits_before_drops) > 1
        latest = self._waits_before_drops[-_EQUAL_DROPS:]
        if (
            not (died or marks)
            and len(latest) == _EQUAL_DROPS
            and 1 < max(latest) < 1.15 * min(latest)
        ):
            raise self._loss(
                f"it closed {_EQUAL_DROPS} times after {min(latest):.0f} s of silence while the "
                "server stayed up, which looks like a proxy's idle limit; raise that limit, or set "
                f"the keepalive below it ({how_to_set('keepalive', 'Timeouts(keepalive=)')})",
                restartable=False,
            )
        if len(self._waits_before_drops) >= _MAX_DROPS:
            raise self._crash_loss(
                f"the session ended each of the {_MAX_DROPS} times that this action was sent"
            )

    def _blame_step(self, timeout: RolloutError | None) -> None:
        """Raise the error for a step that hung or killed its server while it was sent alone."""
        what = f"the server {'stalled' if timeout else 'died'} when this action was sent alone"
        self._failures_alone += 1
        if self._context.settings.shared:  # it was alone only in this pool
            if self._failures_alone > 1:
                raise self._crash_loss(what)
        elif timeout:
            raise _FatalStep(StepTimeout(f"{timeout.message} ({what})", endpoint=self._lease.url))
        elif self._lease.is_scored:
            crash = f"{what}, so it is crashing the env; read the server's log"
            raise _FatalStep(EnvError(crash, code="CRASHED", endpoint=self._lease.url))
        else:
            raise self._crash_loss(what)

    def _crash_loss(self, evidence: str) -> EpisodeLost:
        why = f"{evidence}; it may be crashing the env, so read the server's log"
        return self._loss(why, restartable=False)

    def _final_error(self, error: Exception) -> RolloutError:
        """Return the error to give the caller, for the one that ended the recovery."""
        if isinstance(error, EpisodeLost | OutOfMemory):
            return error
        if isinstance(error, MemoryError):
            return OutOfMemory()
        if self._journal or not isinstance(error, RolloutError):
            lost = self._loss(f"it could not be resumed: {getattr(error, 'message', repr(error))}")
            lost.__cause__ = error
            return lost
        if isinstance(error, LinkLost):
            return ConnectFailed(
                f"every try at a {self._kind} failed: {error.message}; read the server's log",
                endpoint=error.endpoint,
            )
        return error

    def _loss(self, why: str, **details: Any) -> EpisodeLost:
        pending = len(self._journal)
        message = f"episode lost before step {pending} was answered: {self._cause}, and {why}"
        details.setdefault("step", pending)
        return EpisodeLost(message, endpoint=self._lease.url, **details)

    def _log(self, event: str, **facts: object) -> None:
        log(endpoint=self._lease.url, session=self._session).info(event, **facts)
