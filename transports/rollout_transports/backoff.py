"""Retries with growing pauses, for all code that retries or polls."""

import math
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic
from typing import TypeVar

import tenacity

T = TypeVar("T")

_jitter = random.Random()  # not the global generator, which trainers seed


def jittered(seconds: float) -> float:
    """Return a random time between half of `seconds` and all of it."""
    return seconds * _jitter.uniform(0.5, 1)


@dataclass(frozen=True)
class Backoff:
    """Pauses that double from `first` to `longest`, for `attempts` tries or `deadline` seconds."""

    first: float
    longest: float
    deadline: float = math.inf
    attempts: float = math.inf

    def pause(self, failures: int) -> float:
        """Return the seconds to wait after this many failures."""
        return jittered(min(self.first * 2 ** min(failures - 1, 64), self.longest))

    async def retry(
        self,
        attempt: Callable[[], Awaitable[T]],
        *,
        when: Callable[[BaseException], bool],
        failed: Exception | None = None,
        until: Callable[[], float] | None = None,
    ) -> T:
        """Call `attempt` until it succeeds or a bound is reached, and then raise its last error.

        No try comes sooner than an error's `retry_after` asks.

        Args:
            attempt: Makes one try.
            when: Says whether an error is worth another try.
            failed: The error of a try that the caller has already made.
            until: Returns the deadline on the monotonic clock, in place of `deadline`.
        """
        deadline = monotonic() + self.deadline
        if failed is None:
            try:
                return await attempt()  # nearly always the only try, and tenacity is slow to set up
            except Exception as error:
                failed = error

        def wait(state: tenacity.RetryCallState) -> float:
            error = state.outcome and state.outcome.exception()
            return max(self.pause(state.attempt_number), getattr(error, "retry_after", None) or 0)

        def stop(state: tenacity.RetryCallState) -> bool:
            late = monotonic() + state.upcoming_sleep > (until() if until else deadline)
            return late or state.attempt_number >= self.attempts

        earlier = [failed]

        async def once() -> T:
            if earlier:
                raise earlier.pop()
            return await attempt()

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(when), wait=wait, stop=stop, reraise=True
        )
        result: T = await retrying(once)
        return result
