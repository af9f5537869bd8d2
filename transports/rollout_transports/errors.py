"""Every error that rollout raises, and the functions that classify and describe errors.

Details are keyword arguments with defaults, which keeps the errors picklable. A pool recovers from
`LinkLost` and `ServerFull`, so its callers never see those two.
"""

from collections.abc import Set
from typing import Any, Literal, TypeAlias

from pydantic_core import ValidationError

_OUT_OF_MEMORY = (
    "rollout itself ran out of memory; give it more, or play fewer episodes at once "
    "(--concurrency) or shorter ones (--max-steps)"
)


class RolloutError(Exception):
    """The base of every error that rollout raises.

    `message` names the cause and a fix, `endpoint` is the server that it concerns, and `status` is
    the HTTP status behind it. The last two may be `None`.
    """

    def __init__(
        self, message: str, *, endpoint: str | None = None, status: int | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.endpoint = endpoint
        self.status = status

    def __str__(self) -> str:
        return f"{self.endpoint}: {self.message}" if self.endpoint else self.message


class UsageError(RolloutError, ValueError):
    """An argument is bad, or the session's state does not allow the call."""


class InvalidAction(UsageError):
    """An action cannot be sent, or a model's text holds no action."""


class ConnectFailed(RolloutError):
    """The endpoint could not be reached or started.

    `permanent` means that trying again cannot help, and `retry_after` is the pause in seconds that
    the server asked for.
    """

    def __init__(
        self,
        message: str,
        *,
        retry_after: float | None = None,
        permanent: bool = False,
        **origin: Any,
    ) -> None:
        super().__init__(message, **origin)
        self.retry_after = retry_after
        self.permanent = permanent


class AuthFailed(RolloutError):
    """The server answered 401 or 403."""


class ProtocolError(RolloutError):
    """The peer does not speak the protocol, or a message is over a limit."""


class WrongWire(ProtocolError):
    """The server's message format is unclear or wrongly stated, so every episode would fail."""


class Stateless(UsageError):
    """A second step was sent to a server that builds a new env for each request."""


class EnvError(RolloutError):
    """The server answered with an error: `code` is its code and `details` all that it sent."""

    def __init__(
        self,
        message: str,
        *,
        code: str = "UNKNOWN",
        details: dict[str, Any] | None = None,
        **origin: Any,
    ) -> None:
        super().__init__(message, **origin)
        self.code = code
        self.details = details or {}


class StepTimeout(RolloutError):
    """No reply came within `Timeouts.step`."""


class PoolTimeout(RolloutError):
    """The sessions asked for did not become free within `Timeouts.acquire`, or never can."""


class EpisodeLost(RolloutError):
    """The episode cannot go on as one that a single env instance produced.

    `step` is where it broke (0 is the reset) and `field` what differed in a replay.
    `restartable` is false when the action itself seems to bring the session down.
    """

    def __init__(
        self,
        message: str,
        *,
        step: int | None = None,
        field: str | None = None,
        restartable: bool = True,
        **origin: Any,
    ) -> None:
        super().__init__(message, **origin)
        self.step = step
        self.field = field
        self.restartable = restartable


class TooManyFailures(RolloutError):
    """So many recent episodes failed that the run was stopped."""


class OutOfMemory(RolloutError):
    """This process could not hold a reply. That is no episode's fault, so it stops the job."""

    def __init__(self, message: str = _OUT_OF_MEMORY, **origin: Any) -> None:
        super().__init__(message, **origin)


class LinkLost(RolloutError):
    """The link dropped. `sent` is true if a request was on its way, and so may have run."""

    def __init__(
        self,
        message: str,
        *,
        close_code: int | None = None,
        sent: bool = False,
        retry_after: float | None = None,
        **origin: Any,
    ) -> None:
        super().__init__(message, **origin)
        self.close_code = close_code
        self.sent = sent
        self.retry_after = retry_after


class ServerFull(RolloutError):
    """The server has no free slot. `capacity` is its own figure, for one server process."""

    def __init__(self, message: str, *, capacity: int | None = None, **origin: Any) -> None:
        super().__init__(message, **origin)
        self.capacity = capacity


# A traceback shows the module that users import from. `rollout` does not export the others.
_INTERNAL = {OutOfMemory, LinkLost, ServerFull}
for _public in {RolloutError, InvalidAction, *RolloutError.__subclasses__()} - _INTERNAL:
    _public.__module__ = "rollout"

Mark: TypeAlias = Literal["server_silent", "client_stalled", "suspect", "not_the_action"]
"""A fact about an error's cause, which decides whether the env or the policy is blamed.

Values:
    server_silent: The server gave no sign of life.
    client_stalled: This process was stopped or blocked during the wait.
    suspect: The server died or stalled during the step.
    not_the_action: What failed validation was not the action that we sent.
"""


def mark(error: RolloutError, *marks: Mark) -> None:
    """Attach facts about its cause to `error`. They survive copying and pickling."""
    vars(error)["_marks"] = {*marks_of(error), *marks}


def marks_of(error: BaseException | None) -> Set[Mark]:
    """Return the facts that `mark` attached to `error`."""
    return getattr(error, "_marks", frozenset())


def is_transient(error: BaseException) -> bool:
    """Return whether trying again may succeed."""
    if isinstance(error, ConnectFailed):
        return not error.permanent
    return isinstance(error, LinkLost | StepTimeout)


def how_to_set(key: str, in_python: str) -> str:
    """Return the text that lists the ways to give an option: flag, sweep key and keyword."""
    return f"--{key.replace('_', '-')}, {key} in a sweep file, or {in_python}"


def describe(error: BaseException) -> str:
    """Return an error as one line. pydantic's input values are left out, as they may be secret."""
    if not isinstance(error, ValidationError):
        return f"{type(error).__name__}: {error}"
    return "; ".join(
        f"{'.'.join(map(str, each['loc'])) or 'value'}: {each['msg']}"
        for each in error.errors()[:5]
    )
