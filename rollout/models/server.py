"""Sends requests to a model that is served through OpenAI's API, and retries those that fail."""

import asyncio
import secrets
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from pydantic_core import to_json

from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import (
    ConnectFailed,
    LinkLost,
    ProtocolError,
    RolloutError,
    StepTimeout,
    is_transient,
)
from rollout_transports.messages import encode

from ..episodes.episode import Episode, Turn
from ..episodes.pausing import outside_gate, policy_version, weights_id
from ..episodes.policy import timeout_suspended
from ..episodes.runner import runner_id
from ..episodes.timing import waiting
from ..options import ServerOptions
from .addresses import urls_of
from .budget import Bill, RunBudget, token_counts
from .completion import TokenCompletion
from .limits import SharedLimits
from .providers import provider_at
from .rates import Reservation
from .refusals import RATE_LIMITED, is_misconfigured
from .replica import Identity, Replica
from .replicas import Replicas
from .replies import ABORTED, ReplyType, has_written, read_reply, require_whole
from .retries import Retries
from .slots import Slots

_CONTEXT_MARGIN = 8  # tokens, since servers keep a few places of the context free


@dataclass
class _Request:
    """One request, through all its tries."""

    path: str
    body: dict[str, Any]
    reply_type: ReplyType
    episode: Episode
    retries: Retries
    sent: int = 0
    tried: dict[Replica, tuple[RolloutError, float]] = field(default_factory=dict)
    """How and when each replica has failed it, since it last waited to be retried."""
    at_fault: Replica | None = None
    """The replica that an error of the present try would be due to."""

    def __post_init__(self) -> None:
        self.has_ids = self.reply_type is TokenCompletion
        self.encode = to_json if self.has_ids else encode  # the first is faster with ids
        self.encoded = self.encode(self.body)


class ModelServer:
    """A client for one model, at one address or on several replicas, within its `limits`."""

    def __init__(
        self, endpoints: list[Endpoint], model: str, options: ServerOptions, limits: SharedLimits
    ) -> None:
        self.model, self.options = model, options
        self.provider = provider_at(endpoints[0].address.host, options.provider)
        self._limits, self._budget = limits, limits.budget or RunBudget.of(options)
        replicas = [Replica(each, options, limits.state_of(each.url)) for each in endpoints]
        self._replicas = Replicas(replicas, model)
        self._salt = secrets.token_hex(8)  # for the calls that no job makes

    async def complete(
        self, path: str, body: dict[str, Any], reply_type: ReplyType, episode: Episode
    ) -> Turn:
        """Post a request, and return the reply. Each attempt's tokens add to `episode.usage`.

        The reply to a prompt of token ids may be one that the server aborted.
        """
        retries, replicas = Retries(self.options.retry), self._replicas
        with waiting(episode, "server"):
            if len(replicas.all) > 1:
                with timeout_suspended():  # a replica that hangs holds this up
                    await self.identify()
            elif weights_id() and not self.provider.hosts:
                await self.identify()  # how to keep an old cache out depends on the kind of server
            provider = replicas.identity.provider if replicas.identity else self.provider
            if provider.cache_field == "cache_salt":  # the weights may change between jobs
                body = body | provider.fields_for_weights(runner_id.get(self._salt), body)
            request = _Request(path, body, reply_type, episode, retries)
            while True:
                sent_before, request.at_fault = request.sent, None
                try:
                    if turn := await self._try(request):
                        return turn
                except RolloutError as error:
                    if self._fails_over(request, error):
                        continue
                    errors = [each for each, _ in request.tried.values()]
                    request.tried.clear()
                    if request.at_fault and is_misconfigured(error):  # another may yet recover
                        error = next(filter(is_transient, errors), error)
                    await self._pause_after(error, retries, request.sent > sent_before)

    async def identify(self) -> Identity:
        """Return what the server says of itself. It is asked once."""
        retries = Retries(self.options.retry)
        while True:
            try:
                return self._replicas.identity or await self._replicas.identify()
            except RolloutError as error:
                await self._pause_after(error, retries)

    async def check_cut(self, turn: Turn, asked: int | None) -> None:
        """Raise if the turn was cut neither at the `asked` length nor by a full context."""
        if turn.finish_reason != "length":
            return
        (prompt, completion), size = token_counts(turn), None
        if asked and (completion >= asked or turn.usage is None):  # then it is an estimate
            return
        with suppress(RolloutError):
            size = (await self.identify()).context
        if not (prompt + completion >= size - _CONTEXT_MARGIN if size else asked):
            raise ProtocolError(
                f"the model server cut a reply at {completion:,} tokens, by a limit of its own; "
                "set --max-tokens (max_tokens=) to a length that it allows",
                endpoint=str(urls_of([each.endpoint for each in self._replicas.all])),
            )

    async def aclose(self) -> None:
        await self._replicas.aclose()

    async def _try(self, request: _Request) -> Turn | None:
        """Queue the request and send it. Return `None` if it must queue again."""
        async with AsyncExitStack() as held:
            async with outside_gate() as call, AsyncExitStack() as taken:
                with timeout_suspended():
                    admitted = await self._queue(request, taken)
                # Nothing is held through a feeder's pause, in which the model may be evaluated.
                if admitted is None or (call and not call.may_enter):
                    return None
                held.push_async_exit(taken.pop_all())
            return await self._send(request, *admitted)

    async def _queue(
        self, request: _Request, taken: AsyncExitStack
    ) -> tuple[Replica, Bill, Reservation] | None:
        """Wait until every limit allows the request. Return `None` if its replica went down."""
        episode, limits, is_retry = request.episode, self._limits, request.sent > 0
        if slots := limits.slots:
            with waiting(episode, "concurrency"):
                await (slots.acquire(first=is_retry) if type(slots) is Slots else slots.acquire())
            taken.callback(slots.release)
        replica = self._replicas.choose(episode, request.tried)
        state, failures = replica.state, replica.state.failures

        def has_to_move() -> bool:
            has_worsened = state.failures > failures or state.congestion.is_paused
            if has_worsened and self._replicas.up(request.tried):
                return True
            state.congestion.require_no_pause(is_last_try=request.retries.is_last_try)
            return False

        await state.congestion.slots.acquire(first=is_retry)
        taken.callback(state.congestion.slots.release)
        if has_to_move():
            return None
        request.at_fault = replica
        await self._replicas.check(replica)
        request.at_fault = None
        bill = await taken.enter_async_context(
            self._budget.request(episode, self.options, len(request.encoded))
        )
        reservation = Reservation(0, None)
        if limits.rates.is_limited:
            reserving = limits.rates.reserve(
                request.body,
                request.encoded,
                first=is_retry,
                counts_max_tokens=self.provider.counts_max_tokens,
            )
            with waiting(episode, "rate"):
                reservation = await taken.enter_async_context(reserving)
        return None if has_to_move() else (replica, bill, reservation)

    async def _send(
        self, request: _Request, replica: Replica, bill: Bill, reservation: Reservation
    ) -> Turn:
        body, encoded, version = request.body, request.encoded, policy_version()
        if (weights := weights_id()) and (identity := self._replicas.identity):
            encoded = request.encode(body | identity.provider.fields_for_weights(weights, body))
        request.at_fault, reservation.may_have_seen = replica, True
        request.sent, sent_at = request.sent + 1, monotonic()
        try:
            with bill.in_flight(is_retry=request.sent > 1):
                response = await replica.send(request.path, encoded)
        except ConnectFailed:  # no connection was made
            reservation.may_have_seen = False
            raise
        except (StepTimeout, LinkLost):
            # Long replies fail in these ways most, so a second try favours short ones.
            request.episode.redrawn = True
            raise
        except asyncio.CancelledError:  # perhaps by a timeout that is shorter than ours
            self._replicas.note_abandoned(replica, sent_at)
            raise
        turn = read_reply(replica.endpoint, response, request.reply_type, request.episode, bill)
        reservation.usage = turn.usage
        # An abort is no fault, unless a replica gives nothing else without being asked to.
        if is_aborted := turn.finish_reason == ABORTED and (weights or has_written(turn)):
            request.at_fault = None
        if not (is_aborted and request.has_ids):
            require_whole(replica.endpoint, turn, request.episode)
        replica.note_reply()
        self._replicas.note_turn(turn, replica)
        for other, (error, failed_at) in request.tried.items():
            if other.state.congestion.last_reply < failed_at and not other.state.failures:
                self._replicas.mark_down(other, error)
        bill.note_turn(turn, len(body["prompt"]) if request.has_ids else None)
        turn.policy_version = version
        return turn

    def _fails_over(self, request: _Request, error: RolloutError) -> bool:
        """Note a failed try, and return whether another replica is to be tried at once."""
        if (replica := request.at_fault) is None:
            return False
        error.endpoint, episode = replica.endpoint.url, request.episode
        self._replicas.note_failure(replica, error)
        if not episode.turns:  # nothing of it is cached
            self._replicas.release(episode)
        request.tried[replica] = error, monotonic()
        if is_misconfigured(error):
            has_another = len(request.tried) < len(self._replicas.all)
            episode.redrawn |= has_another and error.status is None  # it may have been a reply
            return has_another
        # A reply that is too long times out on every replica.
        is_late = request.retries.seconds_failing() > self.options.retry.deadline
        if not is_transient(error) or (is_late and isinstance(error, StepTimeout)):
            return False
        is_only_full = error.status in RATE_LIMITED and replica.state.is_up
        return not is_only_full and bool(self._replicas.up(request.tried))

    async def _pause_after(
        self, error: RolloutError, retries: Retries, was_sent: bool = True
    ) -> None:
        replicas = self._replicas.all
        await retries.pause_after(
            error,
            answered=any(each.answered for each in replicas),
            last_reply=max(each.state.congestion.last_reply for each in replicas),
            was_sent=was_sent,
        )
