"""One conversation with one env instance: one request at a time, each with a deadline."""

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
_LAST_WAIT = 1
_LAST_READ = 0.02  # for a reply that is just behind the sign of life

Answer: TypeAlias = Reply | RolloutError
Receiver: TypeAlias = Callable[[Answer, bytes], None]
"""Called once per request, with its outcome and the bytes that this was parsed from."""


@dataclass(frozen=True, kw_only=True)
class LinkSettings:
    transport: str | None = "ws"
    """With `None`, the connector finds out at first contact."""
    dialect: Dialect = field(default_factory=Dialect)
    attach: bool = False
    connect_timeout: float = 10
    reply_timeout: float = 120
    keepalive: float | None = 60
    max_reply_bytes: int = MAX_REPLY_BYTES
    scored: bool = True
    """Whether to spend requests on finding out if episodes side by side would mix."""
    assumes: bool = False
    """Whether to send an action in the usual shape to a server that declares none, or to stop."""
    resends: bool = True
    """Whether a request that got HTTP 429 is sent again."""


class Link(ABC):
    """A link never reconnects. Once `error` is set it is closed for good.

    Replies carry no request id, so whatever leaves a request unanswered closes the link.
    """

    ids: frozenset[str] = frozenset()
    """The fields of a reply that name its session, and so differ in a replay."""
    server_keeps_time = False
    """Whether the server ends a step that takes too long, so a wait goes on while it is alive."""
    _nudged = False

    def __init__(self, endpoint: Endpoint, settings: LinkSettings, live: set["Link"]) -> None:
        self.error: RolloutError | None = None
        self.on_close: Callable[[], None] | None = None
        self.probe: Callable[[Callable[[], None]], None] | None = None
        """Calls back if the server answers in some other way, for a link that sends no pings."""
        self.patient = False
        """Whether only the reply timeout may end a wait, and not unanswered pings."""
        self.dialect = settings.dialect
        self._endpoint = endpoint
        self._settings = settings
        self._live = live
        self._kind: Kind = "state"
        self._receiver: Receiver | None = None
        self._deadline = self._watched = self._due = 0.0
        self._looks, self._heard = 0, True
        self._marks: set[Mark]
        self._timer: asyncio.TimerHandle | None = None
        live.add(self)

    @property
    def busy(self) -> bool:
        return self._receiver is not None

    @property
    def may_replay_steps(self) -> bool:
        """Whether a step of unknown fate may be played again, after a reset and a replay."""
        return True

    @property
    def cautions(self) -> dict[str, str]:
        """Why the latest episode may not be the one that was meant, by the kind of doubt."""
        return {}

    @property
    def wire(self) -> dict[str, str]:
        """The transport and the shape in use, as the user would state them."""
        shape = self.dialect.known_wire
        return {"transport": "ws", **shape} if shape else {}

    def is_silent(self, seconds: float) -> bool:
        """Whether it is open and waits for no reply, and its last request is that old."""
        idle = not (self.error or self._receiver)
        return idle and 0 < self._deadline < monotonic() + self._settings.reply_timeout - seconds

    def lookup(self, path: str) -> Request:
        """The GET that asks the server about the latest episode."""
        route, _, query = path.partition("?")
        return Request("GET", route, query=query)

    def send(self, kind: Kind, body: bytes, receiver: Receiver) -> None:
        """Start a request on an open, idle link. `receiver` is called later, never from here."""
        self._kind = kind
        self._receiver = receiver
        self._deadline = monotonic() + self._settings.reply_timeout
        if self._timer is None:  # one timer serves many requests: it moves on when it fires early
            self._look_in(self._settings.reply_timeout / 4)
        self._write(kind, body)

    async def exchange(self, kind: Kind, body: bytes = b"{}") -> tuple[Answer, bytes]:
        """`send`, awaited. Cancelling it closes the link."""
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
        """`exchange`, returning the reply and raising the error."""
        outcome, _ = await self.exchange(kind, body)
        if isinstance(outcome, RolloutError):
            raise outcome
        return outcome

    def abort(self) -> None:
        """Close at once. A request in flight gets `LinkLost`."""
        self.drop("the link was closed by this client")

    def drop(self, why: str) -> None:
        self._fail(LinkLost(why))

    async def aclose(self) -> None:
        """Close politely, so that the server's slot is free on return."""
        self.abort()

    @abstractmethod
    def _write(self, kind: Kind, body: bytes) -> None: ...

    @abstractmethod
    def _disconnect(self) -> None: ...

    def _receive(self, raw: bytes) -> None:
        if self._nudged:  # replies come in order, so this one is the nudge's
            self._nudged = False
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
        """The caller is waiting for an answer, whatever was raised."""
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
            self._answer(self._signed(error))
        else:
            self._fail(error)

    def _answer(self, error: RolloutError) -> None:
        receiver, self._receiver = self._receiver, None
        if receiver is not None:
            receiver(error, b"")

    def _fail(self, error: RolloutError, *, sent: bool = True) -> None:
        if self.error is not None:
            return
        self.error = self._signed(error)
        self._live.discard(self)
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
            self._answer(answer)

    def _signed(self, error: RolloutError) -> RolloutError:
        error.endpoint = self._endpoint.url
        error.message = redact(self._endpoint, error.message)
        error.args = (error.message,)
        if isinstance(error, EnvError):
            error.details = redact_json(self._endpoint, error.details)
        return error

    def _look_in(self, seconds: float) -> None:
        self._due = monotonic() + seconds
        self._timer = asyncio.get_running_loop().call_later(seconds, self._look)

    def _look(self) -> None:
        """At each quarter of a long wait, ask for a sign of life, so that a timeout has a cause."""
        self._timer, now, quarter = None, monotonic(), self._settings.reply_timeout / 4
        if self._receiver is None:
            return
        if self._watched != self._deadline:  # another request than at the last look
            self._watched, self._looks, self._marks, self._heard = self._deadline, 0, set(), True
            self._due = self._deadline - 3 * quarter
            if now < self._due:
                self._look_in(self._due - now)
                return
        if now - self._due > quarter / 2:
            self._marks.add("asleep")
        self._looks += 1
        if not self._heard:
            self._marks.add("silent")
        if self._looks <= 4:  # the fourth, at the deadline, finds a stall in the last quarter
            self._heard = False
            self._look_in(quarter if self._looks < 4 else min(quarter, _LAST_WAIT))
            self._ask_for_life()
        elif self.server_keeps_time and not self._marks:
            self._deadline = now + 4 * quarter
            self._look_in(quarter)
        else:
            timeout = StepTimeout(
                f"no reply to a {self._kind} within {self._settings.reply_timeout:g} s; "
                "if the env is just slow, raise the step timeout"
            )
            mark(timeout, *self._marks)
            self._fail(timeout)

    def _ask_for_life(self) -> None:
        if self.probe is not None:
            self.probe(self._hear)

    def _hear(self) -> None:
        self._heard = True
        if self._looks == 4 and self._watched == self._deadline and self._timer and not self.error:
            self._timer.cancel()
            self._look_in(_LAST_READ)
