"""Why an episode failed, told from the error's type and code."""

import errno
from typing import Literal, NamedTuple, TypeAlias

from rollout_transports.errors import (
    ConnectFailed,
    EnvError,
    EpisodeLost,
    InvalidAction,
    LinkLost,
    RolloutError,
    StepTimeout,
)

Phase: TypeAlias = Literal["connect", "reset", "step"]
Kind: TypeAlias = Literal[
    "timeout",
    "unfinished",
    "dropped",
    "env_error",
    "env_fault",
    "http_status",
    "unreachable",
    "protocol_error",
    "policy_error",
]

_OUT_OF_SOCKETS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS)


class Cause(NamedTuple):
    kind: Kind
    phase: Phase
    code: int | str | None = None
    """A drop's close code, or an env's error code."""
    status: int | None = None


def cause_of(error: RolloutError, phase: Phase) -> Cause:
    if isinstance(error, EnvError):
        return Cause("env_error", phase, error.code[:60], error.status)
    if error.status is not None:
        return Cause("http_status", phase, None, error.status)
    match error:
        case LinkLost():
            return Cause("dropped", phase, error.close_code)
        case StepTimeout() | ConnectFailed(__context__=TimeoutError()):
            return Cause("timeout", phase)
        case ConnectFailed():
            return Cause("unreachable", phase)
        case EpisodeLost():
            return Cause("env_fault", phase)
        case InvalidAction():
            return Cause("policy_error", phase)
    return Cause("protocol_error", phase)


def is_our_limit(error: RolloutError) -> bool:
    """Whether this machine ran out of files or ports, which says nothing of the server."""
    return getattr(error.__context__, "errno", None) in _OUT_OF_SOCKETS
