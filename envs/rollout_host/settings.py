"""What a host serves, and its limits."""

import os
from dataclasses import dataclass, field

from rollout_transports.errors import UsageError
from rollout_transports.wire.shape import Wire

GRACE = 60.0
MOST_SESSIONS = 16_384
TOKEN_VARIABLE = "ROLLOUT_HOST_TOKEN"
HASH_SEED = "PYTHONHASHSEED"
IMPORTING = "ROLLOUT_HOST_IMPORTING"
"""A variable that is set while a host imports its env."""


@dataclass(frozen=True, kw_only=True)
class HostSettings:
    spec: str
    """`MODULE:NAME`, `FILE.py:NAME` or a folder."""
    max_sessions: int | None = None
    import_each: bool = False
    grace: float = GRACE
    """How long a session outlives its socket, for a client that asked."""
    step_timeout: float | None = None
    """A step that takes longer is killed. A client may ask for less."""
    transport: str | None = None
    """`"http"` plays an app through its own HTTP routes, even if it has openenv's `/ws` too."""
    wire: Wire = field(default_factory=Wire)
    shared: tuple[str, ...] = ()
    """Absolute paths that all episodes write for real."""
    max_disk: int | None = None
    """The megabytes that one episode may write, if not the default."""
    reuse: bool = False
    """Whether a session plays one episode after another in one process, whatever its client."""
    public: bool = False
    """Whether anyone may connect, so that an episode's files are not handed out."""
    private: bool = False
    """Whether its one client is the pool that started it, which the env's app does not check."""


def hash_seed() -> str:
    """The seed that a host starts with, so that a set of strings has one order in every run."""
    return os.environ.get(HASH_SEED) or "0"


def require_fork() -> None:
    if not hasattr(os, "fork"):
        raise UsageError(
            "hosting an env needs fork, which this system lacks; use Linux, macOS or WSL, or start "
            "the env's own server and give its address"
        )
