"""The master's record of one client, which it passes to each process that serves that client."""

import math
import secrets
import socket
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, TypeAlias

from rollout_transports.wire.routes import Request

from .asgi import Caller
from .process_tree import Stopwatch

Arguments: TypeAlias = dict[str, Any]


class Setup(Enum):
    """Work for later episodes that a new process must do first. One process does it at a time."""

    BUILD_ENV = auto()
    """Build the env, and become the base template if the env can be shared."""
    IMPORT_PACKAGES = auto()
    """Import the packages that a reset would import, and become the base template."""
    DETECT_COUNTING = auto()
    """Find out whether the env chooses its problems by counting its resets."""
    MAKE_CHECKPOINT = auto()
    """Run the resets that are numbered before this one, and become a template for this one."""


@dataclass
class Reset:
    """A client's request for an episode. `hosting` describes the keys that our client adds."""

    request: bytes
    arguments: Arguments
    number: int | None
    """How many resets of its series come before it, for an env that counts them."""
    series: str | None
    entropy: str | None
    prerequisites: list[Arguments]
    """The session's earlier resets that may have set something up for this one."""
    signature: int
    """What `signature_of` gives for the prerequisites and the arguments."""
    unread: bytes = b""
    """For the next process, what has been read from the socket and not answered."""
    replies_sent: int = 0
    link_version: int = 0


@dataclass
class BusyPeriod:
    """What the watchdog has measured since a worker's activity counter last changed."""

    activity: int = 0
    stopwatch: Stopwatch | None = None
    disconnected_for: float = 0
    peeked_bytes: int = 0


@dataclass(eq=False, kw_only=True)
class Worker:
    """One session, or one request outside any session, with the process that now serves it."""

    link: socket.socket | None = None
    """The master's copy of the client's socket."""
    link_version: int = 0
    """How often the client has reconnected."""
    request: Request | None = None
    """The HTTP request to answer, or `None` if `link` is a session's WebSocket."""
    caller: Caller | None = field(default=None, repr=False)
    """Who the client is, if the env's app is to check that."""
    is_session: bool = True
    is_kept: bool = False
    """Whether the session outlives its socket, once it has been reset."""
    over_http: bool = False
    """Whether the session was created by JSON-RPC over HTTP, so that calls arrive that way too."""
    speaks_rpc: bool = False
    """Whether the WebSocket carries bare JSON-RPC in place of the standard frames."""
    pack: str | None = None
    """If the WebSocket carries many sessions, the form of their messages."""
    reuse: bool = False
    step_timeout: float = math.inf
    session_id: str = field(default_factory=lambda: secrets.token_urlsafe(24), repr=False)
    latest_clone_id: str = field(default="", repr=False)
    slot: int = 0
    """The worker's index in `SharedStatus.activity`."""

    reset: Reset | None = field(default=None, repr=False)
    """The reset that the last process has handed over, until the next process is ready."""
    setup: Setup | None = None
    is_last_try: bool = False
    """Whether the host gives up on a base template if this process cannot become one."""
    catch_up: list[Arguments] | None = field(default=None, repr=False)
    """For an env that counts its resets, the resets that the process must run before its own."""

    pid: int | None = None
    channel: socket.socket | None = None
    has_handed_over: bool = False
    """Whether the process has given up the session, and is only closing its env."""
    busy: BusyPeriod = field(default_factory=BusyPeriod)
    timed_out_at: int | None = None
    """The activity counter at which the watchdog found that the process had taken too long."""

    @property
    def client_identity(self) -> object:
        return self.caller and self.caller.identity

    @property
    def is_app_socket(self) -> bool:
        """Whether the request is for one of the app's own WebSocket routes, such as `/harness`."""
        return self.request is not None and "sec-websocket-key" in (self.request.headers or {})

    @property
    def counts_as_session(self) -> bool:
        """Whether the worker counts towards `--max-sessions`."""
        return self.is_session or self.is_app_socket

    def picklable(self) -> "Worker":
        """Return a copy that can be sent to another process."""
        return replace(self, link=None, channel=None, busy=BusyPeriod())
