"""Applies a `RetryPolicy`, and says which bound to raise when it runs out."""

from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TypeVar

from rollout_transports.backoff import Backoff
from rollout_transports.errors import ConnectFailed, RolloutError, how_to_set, is_transient

from ..options import RetryPolicy

T = TypeVar("T")


def backoff_of(policy: RetryPolicy, *, answered: bool = True) -> Backoff:
    """Return the policy's pauses and bounds, for a server that has or has never `answered`."""
    deadline = policy.deadline if answered else min(policy.deadline, policy.first_contact)
    return Backoff(policy.backoff, policy.max_backoff, deadline, policy.attempts)


def gave_up(
    policy: RetryPolicy, error: RolloutError, since: float, *, answered: bool
) -> ConnectFailed:
    """Return the error for a server that has been silent `since` then, naming the bound it hit."""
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


async def ask_with_retries(
    policy: RetryPolicy, ask: Callable[[], Awaitable[T]], *, answered: bool = False
) -> T:
    """Repeat a request that changes nothing until it is answered, or the policy runs out."""
    since = monotonic()
    try:
        return await backoff_of(policy, answered=answered).retry(ask, when=is_transient)
    except ConnectFailed as error:
        if error.permanent:
            raise
        raise gave_up(policy, error, since, answered=answered) from None
