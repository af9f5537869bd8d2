"""`Link`: a connection to one env instance, which carries one request at a time."""

import asyncio
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, TypeAlias

from .dialects import SESSION_ENDING_CODES, Dialect
from .endpoint import Endpoint, redact, redact_json
from .errors import (
    EnvError,
    LinkLost,
    Mark,
    OutOfMemory,
    ProtocolError,
    RolloutError,
    StepTimeout,
    mark,
)
from .messages import Kind, Reply
from .wire.routes import Request

MAX_REPLY_BYTES = 100 * 2**20
_LAST_WAIT = 1  # seconds after the deadline to wait for a sign of life
_LAST_READ = 0.02  # the wait for a reply that is just behind the last sign of life

Answer: TypeAlias = Reply | RolloutError
Receiver: TypeAlias = Callable[[Answer, bytes], None]
"""A callback that gets a request's outcome, and the bytes that it was parsed from."""


@dataclass(frozen=True, kw_only=True)
class LinkSettings:
    """The transport, format and limits that all links of a connector share. Times are seconds."""

    transport: str | None = "ws"
    """`"ws"` or `"http"`. With `None`, the connector finds out at first contact."""
    dialect: Dialect = field(default_factory=Dialect)
    attach: bool = False
    connect_timeout: float = 10
    reply_timeout: float = 120
    keepalive: float | None = 60
    max_reply_bytes: int = MAX_REPLY_BYTES
    scored: bool = True
    """Whether to make extra requests that show if concurrent episodes would share one env."""
    assumes: bool = False
    """Whether to guess the shape of an action if the server declares none, or else to raise."""
    resends: bool = True
    """Whether a request that got HTTP 429 is sent again."""


class Link(ABC):
    """The base of the WebSocket and HTTP links, with their reply timeout and error handling.

    A link never reconnects: once `error` is set, it is closed for good. Replies carry no request
    id, so anything that leaves a request unanswered closes the link.
    """

    ids: frozenset[str] = frozenset()
    """The fields of a reply that name its session, and so differ in a replay."""
    server_times_steps = False
    """Whether the server ends a slow step itself, so we wait for as long as it is alive."""
    _awaits_ping_reply = False

    def __init__(self, endpoint: Endpoint, settings: LinkSettings, open_links: set["Link"]) -> None:
        self.error: RolloutError | None = None
        self.on_close: Callable[[], None] | None = None
        """Called once, when the link closes."""
        self.probe: Callable[[Callable[[], None]], None] | None = None
        """For a link without pings: checks the server's health, and calls back if it answers."""
        self.patient = False
        """Whether unanswered pings are ignored, so that only the reply timeout ends a wait."""
        self.dialect = settings.dialect
        self._endpoint = endpoint
        self._settings = settings
        self._open_links = open_links
        self._kind: Kind = "state"
        self._receiver: Receiver | None = None
        self._deadline = self._watched = self._check_due = 0.0
        self._checks, self._is_alive = 0, True
        self._marks: set[Mark]
        self._timer: asyncio.TimerHandle | None = None
        open_links.add(self)

    @property
    def busy(self) -> bool:
        return self._receiver is not None

    @property
    def may_replay_steps(self) -> bool:
        """Whether a step that may or may not have run can be sent again after a replay."""
        return True

    @property
    def cautions(self) -> dict[str, str]:
        """Warnings that the latest episode may not be the intended one, by kind of doubt."""
        return {}

    @property
    def wire(self) -> dict[str, str]:
        """The transport and the message format in use, as settings of a `Wire`."""
        shape = self.dialect.known_wire
        return {"transport": "ws", **shape} if shape else {}

    def is_idle_for(self, seconds: float) -> bool:
        """Return whether it is open, awaits no reply, and has sent no request for `seconds`."""
        idle = not (self.error or self._receiver)
        return idle and 0 < self._deadline < monotonic() + self._settings.reply_timeout - seconds

    def lookup(self, path: str) -> Request:
        """Build the GET that asks the server about the latest episode, at `path`."""
        route, _, query = path.partition("?")
        return Request("GET", route, query=query)

    def send(self, kind: Kind, body: bytes, receiver: Receiver) -> None:
        """Start a request on an open, idle link. `receiver` is called later, never from here."""
        self._kind = kind
        self._receiver = receiver
        self._deadline = monotonic() + self._settings.reply_timeout
        if self._timer is None:  # one timer serves many requests: it moves on when it fires early
            self._check_in(self._settings.reply_timeout / 4)
        self._write(kind, body)

    async def exchange(self, kind: Kind, body: bytes = b"{}") -> tuple[Answer, bytes]:
        """Send a request, and return its reply or error. Cancelling this closes the link."""
        if self.error is not None:
            return self.error, b""
        answer: asyncio.Future[tuple[Answer, bytes]] = asyncio.get_running_loop().create_future()

        def receive(outcome: Answer, raw: bytes) -> None:
            if not answer.done():
                answer.set_result((outcome, raw))

        self.send(kind, body, receive)
        try:
            return await answer
        except asyncio.CancelledError:
            self.abort()
            raise

    async def request(self, kind: Kind, body: bytes = b"{}") -> Any:
        """Send a request, and return its reply or raise its error."""
        outcome, _ = await self.exchange(kind, body)
        if isinstance(outcome, RolloutError):
            raise outcome
        return outcome

    def abort(self, why: str = "the link was closed by this client") -> None:
        """Close at once. A request in flight gets a `LinkLost` that says `why`."""
        self._fail(LinkLost(why))

    async def aclose(self) -> None:
        """Close in the orderly way, so that the server's slot is free on return."""
        self.abort()

    @abstractmethod
    def _write(self, kind: Kind, body: bytes) -> None: ...

    @abstractmethod
    def _disconnect(self) -> None: ...

    def _receive(self, raw: bytes) -> None:
        if self._awaits_ping_reply:  # replies come in order, so this answers the keep-awake ping
            self._awaits_ping_reply = False
            return
        try:
            reply = self.dialect.parse(self._kind, raw)
        except RolloutError as error:
            self._receive_error(error.with_traceback(None))
        except Exception as error:
            self._fail_to_read(error)
        else:
            self._deliver(reply, raw)

    def _fail_to_read(self, error: Exception) -> None:
        """Close the link over an unexpected error, since the caller must get some answer."""
        if isinstance(error, MemoryError):
            self._fail(OutOfMemory())
        else:
            self._fail(ProtocolError(f"reading the reply raised {error!r:.300}; fix the dialect"))

    def _deliver(self, reply: Reply, raw: bytes) -> None:
        receiver, self._receiver = self._receiver, None
        if receiver is None:
            self._fail(ProtocolError("the server sent a reply that nobody asked for; fix the env"))
        else:
            receiver(reply, raw)

    def _receive_error(self, error: RolloutError) -> None:
        survivable = isinstance(error, EnvError) and error.code not in SESSION_ENDING_CODES
        if survivable and self._receiver:
            self._deliver_error(self._with_endpoint(error))
        else:
            self._fail(error)

    def _deliver_error(self, error: RolloutError) -> None:
        receiver, self._receiver = self._receiver, None
        if receiver is not None:
            receiver(error, b"")

    def _fail(self, error: RolloutError, *, sent: bool = True) -> None:
        if self.error is not None:
            return
        self.error = self._with_endpoint(error)
        self._open_links.discard(self)
        if self._timer is not None:
            self._timer.cancel()
        self._disconnect()
        on_close, self.on_close = self.on_close, None
        if on_close is not None:
            on_close()
        if self._receiver is not None:
            answer = copy.copy(error)
            if isinstance(answer, LinkLost):
                answer.sent = sent
            self._deliver_error(answer)

    def _with_endpoint(self, error: RolloutError) -> RolloutError:
        error.endpoint = self._endpoint.url
        error.message = redact(self._endpoint, error.message)
        error.args = (error.message,)
        if isinstance(error, EnvError):
            error.details = redact_json(self._endpoint, error.details)
        return error

    def _check_in(self, seconds: float) -> None:
        self._check_due = monotonic() + seconds
        self._timer = asyncio.get_running_loop().call_later(seconds, self._check_progress)

    def _check_progress(self) -> None:
        """At each quarter of a long wait, ask for a sign of life, to learn a timeout's cause."""
        self._timer, now, quarter = None, monotonic(), self._settings.reply_timeout / 4
        if self._receiver is None:
            return
        if self._watched != self._deadline:  # a new request since the last check
            self._watched, self._checks = self._deadline, 0
            self._marks, self._is_alive = set(), True
            self._check_due = self._deadline - 3 * quarter
            if now < self._check_due:
                self._check_in(self._check_due - now)
                return
        if now - self._check_due > quarter / 2:
            self._marks.add("client_stalled")
        self._checks += 1
        if not self._is_alive:
            self._marks.add("server_silent")
        if self._checks <= 4:  # the fourth, at the deadline, finds a stall in the last quarter
            self._is_alive = False
            self._check_in(quarter if self._checks < 4 else min(quarter, _LAST_WAIT))
            self._request_sign_of_life()
        elif self.server_times_steps and not self._marks:
            self._deadline = now + 4 * quarter
            self._check_in(quarter)
        else:
            timeout = StepTimeout(
                f"no reply to a {self._kind} within {self._settings.reply_timeout:g} s; "
                "if the env is just slow, raise the step timeout"
            )
            mark(timeout, *self._marks)
            self._fail(timeout)

    def _request_sign_of_life(self) -> None:
        if self.probe is not None:
            self.probe(self._note_sign_of_life)

    def _note_sign_of_life(self) -> None:
        self._is_alive = True
        if self._checks == 4 and self._watched == self._deadline and self._timer and not self.error:
            self._timer.cancel()
            self._check_in(_LAST_READ)
