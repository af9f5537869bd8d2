"""What a host serves, and its limits."""

import os
from dataclasses import dataclass, field

from rollout_transports.errors import UsageError
from rollout_transports.wire.shape import Wire

GRACE = 60.0
MAX_SESSIONS = 16_384
TOKEN_VARIABLE, PROOF_VARIABLE = "ROLLOUT_HOST_TOKEN", "ROLLOUT_HOST_PROOF"
HASH_SEED = "PYTHONHASHSEED"
REGISTRATION_VARIABLE = "ROLLOUT_HOST_REGISTRATION"
IMPORTING = "ROLLOUT_HOST_IMPORTING"
"""The name of a variable that is set while a host imports its env."""


@dataclass(frozen=True, kw_only=True)
class HostSettings:
    """The settings of one host, from `Local` or from `rollout serve`."""

    spec: str
    """`MODULE:NAME`, `FILE.py:NAME` or a folder."""
    registration: str | None = field(default=None, repr=False)
    """For `gym:ID`, Gymnasium's `EnvSpec`, pickled, in base64. `spec` names its entry point."""
    max_sessions: int | None = None
    import_each: bool = False
    grace: float = GRACE
    """The seconds that a session outlives its socket, if its client asked for that."""
    step_timeout: float | None = None
    """A step that takes longer is killed. A client may ask for less."""
    transport: str | None = None
    """`"http"` plays an app through its own HTTP routes, even if it has openenv's `/ws` too."""
    wire: Wire = field(default_factory=Wire)
    shared: tuple[str, ...] = ()
    """Absolute paths that are common to all episodes, and keep what is written to them."""
    max_disk: int | None = None
    """The megabytes that one episode may write, if not the default."""
    real_files: bool = False
    """Whether nothing is private, as in Gymnasium's own vector envs."""
    reuse: bool = False
    """Whether every session plays all its episodes in one process, even if it does not ask to."""
    public: bool = False
    """Whether anyone may connect. An episode's files are then not handed out."""
    private: bool = False
    """Whether the only client is the pool that started the host. The app then checks no client."""
    proof: str = field(default="", repr=False)
    """The secret by which that pool knows the host. A host that has none packs no sessions."""


def hash_seed() -> str:
    """Return the host's `PYTHONHASHSEED`, which gives a set of strings one order in every run."""
    return os.environ.get(HASH_SEED) or "0"


def require_fork() -> None:
    if not hasattr(os, "fork"):
        raise UsageError(
            "hosting an env needs fork, which this system lacks; use Linux, macOS or WSL, or start "
            "the env's own server and give its address"
        )
