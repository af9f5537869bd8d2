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
from .errors import EnvError, LinkLost, ProtocolError, RolloutError, StepTimeout
from .messages import Kind, Reply

MAX_REPLY_BYTES = 100 * 2**20

Answer: TypeAlias = Reply | RolloutError
Receiver: TypeAlias = Callable[[Answer, bytes], None]
"""Called once per request, with its outcome and the bytes that this was parsed from."""


@dataclass(frozen=True, kw_only=True)
class LinkSettings:
    transport: str = "ws"
    dialect: Dialect = field(default_factory=Dialect)
    attach: bool = False
    connect_timeout: float = 10
    reply_timeout: float = 120
    keepalive: float | None = 60
    max_reply_bytes: int = MAX_REPLY_BYTES


class Link(ABC):
    """A link never reconnects. Once `error` is set it is closed for good.

    Replies carry no request id, so whatever leaves a request unanswered closes the link.
    """

    def __init__(self, endpoint: Endpoint, settings: LinkSettings, live: set["Link"]) -> None:
        self.error: RolloutError | None = None
        self.on_close: Callable[[], None] | None = None
        self._endpoint = endpoint
        self._settings = settings
        self._live = live
        self._kind: Kind = "state"
        self._receiver: Receiver | None = None
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None
        live.add(self)

    def send(self, kind: Kind, body: bytes, receiver: Receiver) -> None:
        """Start a request on an open, idle link. `receiver` is called later, never from here."""
        self._kind = kind
        self._receiver = receiver
        self._deadline = monotonic() + self._settings.reply_timeout
        if self._timer is None:  # one timer serves many requests: it moves on when it fires early
            self._watch_deadline()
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
        self._fail(LinkLost("the link was closed by this client"))

    async def aclose(self) -> None:
        """Close politely, so that the server's slot is free on return."""
        self.abort()

    @abstractmethod
    def _write(self, kind: Kind, body: bytes) -> None: ...

    @abstractmethod
    def _disconnect(self) -> None: ...

    def _receive(self, raw: bytes) -> None:
        try:
            reply = self._settings.dialect.parse(self._kind, raw)
        except RolloutError as error:
            self._receive_error(error.with_traceback(None))
            return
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

    def _watch_deadline(self) -> None:
        left = self._deadline - monotonic()
        self._timer = asyncio.get_running_loop().call_later(left, self._check_deadline)

    def _check_deadline(self) -> None:
        self._timer = None
        if self._receiver is None:
            return
        if monotonic() < self._deadline:
            self._watch_deadline()
            return
        self._fail(
            StepTimeout(
                f"no reply to a {self._kind} within {self._settings.reply_timeout:g} s; "
                "if the env is just slow, raise the step timeout"
            )
        )
