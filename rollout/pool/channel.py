"""Sends a session's requests, with callbacks so that a healthy step needs no task.

`run_one` and `run_batch` call `Channel.start` and wait on one future. The link calls the channel
back with the reply, and `finish` returns the outcome. Only a session in recovery gets a task.
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import monotonic
from typing import Any, NamedTuple

from rollout_envs.adapters.payloads import (
    blames_the_action,
    encode_action,
    encode_reset,
    read_reply,
    reply_mismatch_error,
)
from rollout_transports.errors import (
    EnvError,
    EpisodeLost,
    OutOfMemory,
    ProtocolError,
    RolloutError,
    UsageError,
    mark,
)
from rollout_transports.events import log
from rollout_transports.host_connector import Deal, HostLink
from rollout_transports.link import Answer
from rollout_transports.messages import Encoded, Kind, StepResult, encode
from rollout_transports.wire.replies import require_one_reward

from .context import PoolContext
from .journal import Journal
from .lease_queue import Lease
from .recovery import Recovery, needs_recovery

_PENDING = object()
# During a long step or our own stall no keep-awake is sent, so the server may have closed the env.
_LONG_GAP = 5
_UNSTARTED = "no episode is running; reset first"
_BUSY = "the session is busy with another call; await that one first"
_DONE = "the episode is done; reset to start another"
_RELEASED = "the session was given back to the pool; use it only inside its with block"


class ForkPoint(NamedTuple):
    """A moment in an episode, from which forks start."""

    journal: Journal
    refusal: str | None
    """Why a step would be refused there, as after the episode's end, or `None`."""


class Channel:
    """The state of one session: its lease, its episode's journal and the request in flight."""

    def __init__(self, context: PoolContext, lease: Lease, number: int) -> None:
        self.lease = lease
        self.number = number
        self.takes_several_rewards = False
        """Whether a reward of several parts, which may be the players', is left to the caller."""
        self._context = context
        ids, volatile = lease.slot.link.ids if lease.slot else (), context.settings.adapter.volatile
        dialect = lease.slot.link.dialect if lease.slot else context.settings.links.dialect
        self._journal = Journal(dialect, {*volatile, *ids} if ids else volatile)
        self._refusal: str | None = _UNSTARTED  # why a step would be refused now
        self._kind: Kind = "state"
        self._body = b""
        self._sent_at, self._was_idle = monotonic(), False
        self._notify: Callable[[], None] | None = None
        self._outcome: Any = _PENDING
        self._recovery: asyncio.Task[None] | None = None

    def start(self, kind: Kind, argument: Any, notify: Callable[[], None]) -> None:
        """Send a request, or raise `UsageError` having sent and changed nothing."""
        if self._notify is not None:
            raise self._misuse(_BUSY)
        if self._refusal is not None and not self._allows(kind):
            raise self._misuse(self._refusal)
        self._body = self._encode(kind, argument)
        self._kind, self._notify = kind, notify
        if kind == "reset":
            self._begin_episode(argument or {})
        now, slot = monotonic(), self.lease.slot
        if now - self._sent_at > _LONG_GAP:
            self._was_idle = True
        self._sent_at = now
        is_held_up = slot is None or slot.link.error or slot.server.isolation.waiting
        if is_held_up or self.lease.alone or kind == "replay":
            self._recover(None)
        else:
            assert slot is not None
            slot.link.send(kind, self._body, self._receive)

    def finish(self) -> Any:
        """Return the reply or error of the request, once `notify` has been called."""
        outcome, self._outcome, self._notify = self._outcome, _PENDING, None
        return outcome

    def abandon(self) -> None:
        """End the episode of a cancelled caller, who cannot know whether its request ran."""
        self._interrupt()
        self.finish()
        if self._refusal is not _RELEASED:
            self._end("the episode ended when a call was cancelled; reset to start again")

    def release(self) -> None:
        """Give the lease back. A slot whose env the server may have closed as idle is dropped."""
        if self._refusal is _RELEASED:
            return
        if self._interrupt():
            self._settle(self._misuse(_RELEASED))
        self._end(_RELEASED)
        was_idle = self._was_idle or monotonic() - self._sent_at > _LONG_GAP
        if was_idle and not (self.lease.slot and isinstance(self.lease.slot.link, HostLink)):
            self.lease.drop()
        self.lease.release()

    def point(self) -> ForkPoint:
        """Return the current point of the episode. Raise `UsageError` if it cannot be forked."""
        if self._notify is not None:
            raise self._misuse(_BUSY)
        if self._refusal is not None and not self._allows("fork"):
            raise self._misuse(self._refusal)
        return ForkPoint(self._journal.copy(), self._refusal)

    def start_from(self, point: ForkPoint) -> None:
        """Continue the episode from `point`. With no slot, the next request replays it to there."""
        if self._refusal is _RELEASED:
            raise self._misuse(_RELEASED)
        self._journal, self._refusal = point.journal.copy(), point.refusal

    def _begin_episode(self, arguments: Mapping[str, Any]) -> None:
        self._end(_UNSTARTED)
        journal, context = self._journal, self._context
        journal.is_seeded = context.settings.replays_exactly(arguments)
        journal.is_first_reset = journal.deal is None
        journal.deal = self.lease.deal or Deal(next(context.deals), context.series)
        if self.lease.slot:
            journal.before_reset(self.lease.slot.link)

    def _allows(self, kind: Kind) -> bool:
        if kind in ("fork", "replay"):
            return self._refusal is _DONE
        if kind == "get":
            kind = "state"
        if kind == "state":  # after a loss it would describe some other env instance
            return self._refusal in (_UNSTARTED, _DONE)
        return kind == "reset" and self._refusal is not _RELEASED

    def _encode(self, kind: Kind, argument: Any) -> bytes:
        if type(argument) is Encoded:
            return bytes(argument)
        adapter = self._context.settings.adapter
        try:
            if kind == "step":
                return encode_action(adapter, argument)
            return encode_reset(adapter, argument) if kind == "reset" else encode(argument or {})
        except UsageError as error:
            error.endpoint = self.lease.url
            raise

    def _receive(self, outcome: Answer, raw: bytes) -> None:
        if self._notify is None:
            return  # the link is reporting an interruption of ours
        if isinstance(outcome, RolloutError) and needs_recovery(outcome, self.lease):
            self._recover(outcome)
            return
        try:
            self._settle(self._accept(outcome, raw))
        except MemoryError:
            self._settle(self._reject(OutOfMemory()))
        except Exception as error:
            known = isinstance(error, EpisodeLost | ProtocolError)
            failure = (
                error if known else reply_mismatch_error(self._context.settings.adapter, error)
            )
            assert isinstance(failure, RolloutError)
            failure.endpoint = self.lease.url
            if isinstance(failure, EpisodeLost):
                failure.step = len(self._journal) - 1
            self._settle(self._reject(failure))

    def _accept(self, outcome: Answer, raw: bytes) -> Any:
        context = self._context
        if type(outcome) is not StepResult:
            if isinstance(outcome, dict):
                return context.settings.adapter.state(outcome) if self._kind == "state" else outcome
            assert isinstance(outcome, RolloutError)
            return self._reject(outcome)
        self._journal.record(self._body, outcome, raw)
        result = read_reply(context.settings.adapter, outcome)
        if result.reward is None and not self.takes_several_rewards:
            require_one_reward(result)
        if self._kind == "step":
            context.counters["steps"] += 1
        else:
            context.counters["resets"] += 1
            assert self.lease.slot is not None
            self._journal.after_reset(self.lease.slot.link)
        self._refusal = _DONE if result.done else None
        return result

    def _reject(self, error: RolloutError) -> RolloutError:
        slot = self.lease.slot
        if slot and not slot.link.error and isinstance(error, EnvError | UsageError):
            if self._kind == "step" and isinstance(error, EnvError):
                self._journal.record(self._body, error, b"")  # it may have changed the env
                if error.code == "VALIDATION_ERROR" and not blames_the_action(error, self._body):
                    mark(error, "not_the_action")
            return error
        if isinstance(error, EpisodeLost):
            self._context.counters["lost"] += 1
            log(endpoint=self.lease.url, session=self.number).info(
                "episode_lost", step=error.step, field=error.field, reason=error.message
            )
        self.lease.drop()
        self._end(f"the episode ended with {type(error).__name__}; reset to start again")
        return error

    def _settle(self, outcome: Any) -> None:
        assert self._notify is not None
        self._outcome = outcome
        self._notify()

    def _recover(self, failed: RolloutError | None) -> None:
        recovery = Recovery(
            self._context, self.lease, self._journal, self._kind, self._body, self.number
        )

        async def recover() -> None:
            answer = await recovery.run(failed, monotonic() - self._sent_at)
            self._recovery = None
            self._receive(*answer)

        self._recovery = self._context.tasks.spawn(recover())

    def _interrupt(self) -> bool:
        """Stop an unanswered request, whose reply must never reach a later one."""
        if self._notify is None or self._outcome is not _PENDING:
            return False
        notify, self._notify = self._notify, None
        if self._recovery is not None:
            self._recovery.cancel()
            self._recovery = None
        if self.lease.slot is not None:
            self.lease.slot.link.abort()
            self.lease.drop()
        self._notify = notify
        return True

    def _end(self, refusal: str) -> None:
        self._refusal = refusal
        self._journal.clear()

    def _misuse(self, message: str) -> UsageError:
        return UsageError(message, endpoint=self.lease.url)


async def run_batch(
    kinds: Iterable[Kind], channels: Sequence[Channel], arguments: Iterable[Any]
) -> list[Any]:
    """Send one request on each channel, and return the replies or errors in order."""
    settled: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    refused: dict[Channel, UsageError] = {}
    started: list[Channel] = []
    answered = 0

    def notify() -> None:
        nonlocal answered
        answered += 1
        if answered == len(started) and not settled.done():
            settled.set_result(None)

    try:
        for kind, channel, argument in zip(kinds, channels, arguments, strict=True):
            try:
                channel.start(kind, argument, notify)
            except UsageError as error:
                refused[channel] = error
            else:
                started.append(channel)
        await (settled if started else asyncio.sleep(0))
    except BaseException:
        for channel in started:
            channel.abandon()
        raise
    return [refused[channel] if channel in refused else channel.finish() for channel in channels]


async def run_one(kind: Kind, channel: Channel, argument: Any) -> Any:
    """Send one request, and return its reply or raise its error. It is cheaper than a batch."""
    settled: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def notify() -> None:
        if not settled.done():
            settled.set_result(None)

    channel.start(kind, argument, notify)
    try:
        await settled
    except BaseException:
        channel.abandon()
        raise
    if isinstance(outcome := channel.finish(), RolloutError):
        raise outcome
    return outcome
