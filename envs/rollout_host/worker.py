"""What the master knows of one session, which it passes to each process that serves it."""

import math
import secrets
import socket
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, TypeAlias

from rollout_transports.wire.routes import Request

from .asgi import Caller
from .stopwatch import Stopwatch

Arguments: TypeAlias = dict[str, Any]


def lasting(arguments: Arguments) -> Arguments:
    """Return those of a reset's arguments that may matter to a later episode."""
    given = ((name, it) for name, it in arguments.items() if it is not None)
    return {name: it for name, it in given if name not in ("seed", "episode_id")}


class Duty(Enum):
    """What a new process must do first. Only one process at a time has a duty."""

    BUILD = auto()
    """Build the env, and become the template of all episodes if it may be shared."""
    IMPORT = auto()
    """Import the packages that a reset would, and become the template of all episodes."""
    TRIAL = auto()
    """Find out whether the env counts its resets."""
    DEAL = auto()
    """Run the resets that come before this one, and become the template of this deal."""


@dataclass(kw_only=True)
class Reset:
    """A client's request for an episode."""

    request: bytes
    arguments: Arguments
    deal: int | None
    series: str | None
    entropy: str | None
    earlier: list[Arguments]
    """The session's earlier resets that may have set something up for this one."""
    kind: int
    """Resets with the same names of arguments are of one kind, and share one trial."""


@dataclass(kw_only=True)
class Handover:
    """What a session's process leaves for the next, when it gets a reset that it may not play."""

    reset: Reset
    unread: bytes
    """What has been read from the socket and not answered, with the reset first."""
    answered: int
    link_number: int


@dataclass(eq=False, kw_only=True)
class Worker:
    link: socket.socket | None = None
    """The master's copy of its WebSocket, or of the socket that waits for its one reply."""
    link_number: int = 0
    """How often that has been replaced."""
    request: Request | None = None
    """What it was made for, if that is not a session's WebSocket."""
    caller: Caller | None = field(default=None, repr=False)
    """Its client, if the env's app is to check that."""
    is_session: bool = True
    kept: bool = False
    """Whether the session outlives its socket, once it has been reset."""
    by_rpc: bool = False
    """Whether it was created over HTTP, so that calls reach it that way too."""
    only_rpc: bool = False
    """Whether its socket carries JSON-RPC, and not frames."""
    reuse: bool = False
    step_timeout: float = math.inf
    name: str = field(default_factory=lambda: secrets.token_urlsafe(24), repr=False)
    latest_clone: str = field(default="", repr=False)
    seat: int = 0

    handover: Handover | None = field(default=None, repr=False)
    """From the end of one of its processes until the next is ready."""
    duty: Duty | None = None
    is_last_try: bool = False
    """Whether its duty is given up for good, if its process cannot stay as a template."""
    unplayed: list[Arguments] | None = field(default=None, repr=False)
    """For an env that counts its resets, those that the new process must run before its own."""

    pid: int | None = None
    line: socket.socket | None = None
    has_left: bool = False
    """Whether its process has handed the session over, and is closing its env."""
    turn: int = 0
    """Its count on the board at the last tick. The four below are of that turn."""
    stopwatch: Stopwatch | None = None
    unheard_for: float = 0
    peeked: int = 0
    timed_out: int | None = None

    @property
    def client(self) -> object:
        return self.caller and self.caller.identity

    @property
    def is_app_socket(self) -> bool:
        """Whether it serves a WebSocket route of the app's own, such as `/harness`."""
        return self.request is not None and "sec-websocket-key" in (self.request.headers or {})

    @property
    def is_counted(self) -> bool:
        """Whether it counts towards the most sessions."""
        return self.is_session or self.is_app_socket

    def portable(self) -> "Worker":
        """Return a copy that can be sent to another process."""
        return replace(self, link=None, line=None, stopwatch=None)
