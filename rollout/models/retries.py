"""Decides how long to wait before a request to a model is tried again, and when to give up."""

from contextlib import nullcontext
from time import monotonic

import anyio

from rollout_transports.backoff import jittered
from rollout_transports.errors import ConnectFailed, RolloutError, is_transient

from ..episodes.pausing import outside_gate, weights_id
from ..episodes.policy import timeout_suspended
from ..options import RetryPolicy
from ..pool.retries import backoff_of
from .refusals import BUSY

_TIMER_SLACK = 0.002  # seconds by which a sleep may end early


class Retries:
    """The failures of one request. Unlike `Backoff.retry`, it waits outside a feeder's gate."""

    def __init__(self, policy: RetryPolicy) -> None:
        self._policy = policy
        self._since: float | None = None
        self._weights: str | None = None
        self._failures, self._was_held_back = 0, False

    @property
    def is_last_try(self) -> bool:
        return self._failures + 1 >= self._policy.attempts

    def seconds_failing(self) -> float:
        """Return the time since the first failure, or the first since a feeder's last pause."""
        if self._since is None or weights_id() != self._weights:
            self._since, self._weights = monotonic(), weights_id()
        return monotonic() - self._since

    async def pause_after(
        self,
        error: RolloutError,
        *,
        answered: bool = True,
        last_reply: float = 0.0,
        was_sent: bool = True,
    ) -> None:
        """Wait until the next try is due, or raise the error if there is to be none.

        Args:
            error: How the last try failed.
            answered: Whether the server has ever answered.
            last_reply: When it last served any request.
            was_sent: Whether the try was sent, and not held back by a pause.
        """
        if not is_transient(error):
            raise error
        failing, is_busy = self.seconds_failing(), error.status in BUSY
        # A server that is answering others is full and not down, so this one will get in.
        if serves_others := is_busy and monotonic() - last_reply < failing:
            self._since, failing = last_reply, monotonic() - last_reply
        self._failures += was_sent or not is_busy or (self._was_held_back and not serves_others)
        self._was_held_back = not was_sent
        answered = answered or not isinstance(error, ConnectFailed)
        backoff = backoff_of(self._policy, answered=answered)
        asked = getattr(error, "retry_after", None) or 0
        pause = max(backoff.pause(self._failures), asked and asked + _TIMER_SLACK)
        if failing + pause > backoff.deadline or self._failures >= backoff.attempts:
            raise error
        spread = min(asked, backoff.longest)  # or all that were held back would return at once
        async with outside_gate():
            with timeout_suspended() if is_busy else nullcontext():
                await anyio.sleep(pause + jittered(spread) - spread / 2)
