"""How long a pool waits, and how long it keeps trying."""

from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TypeVar

from pydantic import Field

from rollout_transports.backoff import Backoff
from rollout_transports.errors import ConnectFailed, RolloutError, how_to_set, is_transient

from .arguments import Options

T = TypeVar("T")


class Timeouts(Options, frozen=True):
    """How long a pool waits, in seconds. Raises `UsageError` for a value that is not positive."""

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


class RetryPolicy(Options, frozen=True):
    """How long to keep trying after a link fails: until `attempts` or `deadline` is reached.

    Times are in seconds. Raises `UsageError` for a negative or unknown setting.
    """

    attempts: int = Field(default=100, ge=1)
    """Tries in all, counting the one that failed."""
    deadline: float = Field(default=90, ge=0)
    first_contact: float = Field(default=3, ge=0)
    """The deadline for an address that has never answered, which is more likely a typo."""
    backoff: float = Field(default=0.05, ge=0)
    """The first pause. It doubles up to `max_backoff`, and each is jittered."""
    max_backoff: float = Field(default=2, ge=0)


def backoff_of(policy: RetryPolicy, *, answered: bool = True) -> Backoff:
    """The policy's pauses and bounds, for a server that has or has never `answered`."""
    deadline = policy.deadline if answered else min(policy.deadline, policy.first_contact)
    return Backoff(policy.backoff, policy.max_backoff, deadline, policy.attempts)


def gave_up(
    policy: RetryPolicy, error: RolloutError, since: float, *, answered: bool
) -> ConnectFailed:
    """The last error of a server that has been silent `since` then, and the bound to raise."""
    seconds, deadline = monotonic() - since, backoff_of(policy, answered=answered).deadline
    if seconds + policy.max_backoff < deadline and not getattr(error, "retry_after", None):
        setting = how_to_set("retry_attempts", "RetryPolicy(attempts=)")
    elif deadline == policy.deadline:
        setting = how_to_set("retry_deadline", "RetryPolicy(deadline=)")
    else:
        setting = how_to_set("first_contact", "RetryPolicy(first_contact=)")
    history = "no answer for" if answered else "it has never answered; tried for"
    history += f" {seconds:.0f} s. To wait longer, raise {setting}"
    return ConnectFailed(
        f"{error.message} ({history})", endpoint=error.endpoint, status=error.status
    )


async def ask_patiently(
    policy: RetryPolicy, ask: Callable[[], Awaitable[T]], *, answered: bool = False
) -> T:
    """The answer to a request that changes nothing, and so may be repeated within the policy."""
    since = monotonic()
    try:
        return await backoff_of(policy, answered=answered).retry(ask, when=is_transient)
    except ConnectFailed as error:
        if error.permanent:
            raise
        raise gave_up(policy, error, since, answered=answered) from None
