"""Classifies why a load test's episode failed, from the error's type and code."""

import errno
import re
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
    "check",
]

_OUT_OF_SOCKETS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS)
# An HTTP status in the error messages of requests, httpx, aiohttp, urllib and model SDKs.
_QUOTED_STATUS = re.compile(
    r"\b(?:HTTP(?:/[\d.]+| ?(?:status)?error)?|status(?:[ _]?code)?|error code"
    r"""|(?:client|server) error)[ :='"]{1,4}([45]\d\d)\b"""
    r"|\b([45]\d\d)(?: (?:client|server) error|, message=)",
    re.IGNORECASE,
)


class Cause(NamedTuple):
    """The key under which failed episodes are counted."""

    kind: Kind
    phase: Phase
    code: int | str | None = None
    """A dropped socket's close code, an env's error code, or the names of the failed checks."""
    status: int | None = None
    upstream_status: int | None = None
    """An HTTP status that an env's error message quotes. It never affects a verdict."""


def cause_of(error: RolloutError, phase: Phase) -> Cause:
    """Return the cause under which to count an error that ended an episode in `phase`."""
    if isinstance(error, EnvError):
        quoted = _QUOTED_STATUS.search(str(error.details.get("message"))[:2000])
        upstream = int(quoted[1] or quoted[2]) if quoted else None
        return Cause("env_error", phase, error.code[:60], error.status, upstream)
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


def is_local_limit(error: RolloutError) -> bool:
    """Return whether this machine ran out of files or ports, which is no fault of the server."""
    return getattr(error.__context__, "errno", None) in _OUT_OF_SOCKETS
