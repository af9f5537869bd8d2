"""The settings that users give a pool."""

import random
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, TypeVar

import tenacity
from pydantic import BaseModel, Field, ValidationError

from rollout_envs.adapter import Adapter
from rollout_transports.dialects import dialect_for
from rollout_transports.errors import RolloutError, UsageError
from rollout_transports.link import MAX_REPLY_BYTES, LinkSettings

T = TypeVar("T")

_jitter = random.Random()  # not the global generator, which trainers seed


def jittered(seconds: float) -> float:
    return seconds * _jitter.uniform(0.5, 1)


def describe(error: ValidationError) -> str:
    """Pydantic's findings on one line, without the values, which may be huge or secret."""
    return "; ".join(
        f"{'.'.join(map(str, each['loc'])) or 'value'}: {each['msg']}"
        for each in error.errors()[:5]
    )


class _Settings(BaseModel, frozen=True, extra="forbid", defer_build=True):
    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise UsageError(f"bad {type(self).__name__}: {describe(error)}") from None


class Timeouts(_Settings, frozen=True):
    """All in seconds."""

    connect: float = Field(default=10, gt=0)
    """One handshake."""
    step: float = Field(default=120, gt=0)
    """Any one reply."""
    acquire: float = Field(default=300, gt=0)
    """The wait for free sessions."""
    keepalive: float | None = Field(default=60, gt=0)
    """How long a silent peer is tolerated. `None` sends no pings."""
    idle: float = Field(default=30, gt=0)
    """How long an unused socket keeps its slot on the server."""
    startup: float = Field(default=600, gt=0)
    """The wait for a Space to wake, or for a launched server to become healthy."""


class RetryPolicy(_Settings, frozen=True):
    """How long to keep trying after a link fails: whichever of the two bounds comes first."""

    attempts: int = Field(default=100, ge=1)
    """Tries in all, counting the one that failed."""
    deadline: float = Field(default=90, ge=0)
    first_contact: float = Field(default=3, ge=0)
    """The deadline for an address that has never answered, which is more likely a typo."""
    backoff: float = Field(default=0.05, ge=0)
    """The first pause. It doubles up to `max_backoff`, and each is jittered."""
    max_backoff: float = Field(default=2, ge=0)


async def retry(
    policy: RetryPolicy,
    attempt: Callable[[], Awaitable[T]],
    *,
    when: Callable[[BaseException], bool],
    failed: RolloutError | None = None,
    until: Callable[[], float] | None = None,
) -> T:
    """Call `attempt` within the policy, and raise its last error.

    `failed` is the error of a try already made. `until` gives the deadline on the monotonic clock.
    """
    deadline = monotonic() + policy.deadline
    backoff = tenacity.wait_exponential(multiplier=policy.backoff, max=policy.max_backoff)

    def wait(state: tenacity.RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        return max(jittered(backoff(state)), getattr(error, "retry_after", None) or 0)

    def stop(state: tenacity.RetryCallState) -> bool:
        late = monotonic() + state.upcoming_sleep > (until() if until else deadline)
        return late or state.attempt_number >= policy.attempts

    async def once() -> T:
        nonlocal failed
        if failed is not None:
            error, failed = failed, None
            raise error
        return await attempt()

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(when), wait=wait, stop=stop, reraise=True
    )
    result: T = await retrying(once)
    return result


def link_settings(
    adapter: Adapter,
    timeouts: Timeouts,
    *,
    transport: str = "ws",
    attach: bool = False,
    max_reply_bytes: int = MAX_REPLY_BYTES,
) -> LinkSettings:
    if attach and (transport, adapter.dialect) != ("ws", "standard"):
        raise UsageError("attach needs standard frames over WebSocket; use resume='replay'")
    given = "step" in timeouts.model_fields_set
    return LinkSettings(
        transport=transport,
        dialect=dialect_for(adapter.dialect, transport),
        attach=attach,
        connect_timeout=timeouts.connect,
        reply_timeout=timeouts.step if given else adapter.step_timeout or timeouts.step,
        keepalive=timeouts.keepalive,
        max_reply_bytes=max_reply_bytes,
    )


def require_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (hasattr(count, "__index__") and count >= 1):
            raise UsageError(f"{name} is {count!r}; use a whole number, 1 or more")
