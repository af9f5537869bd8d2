"""The master's sockets that no worker has: it reads their HTTP request, or sees them off."""

import http.client
import selectors
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any

import h11

from rollout_envs.frames import MOST_REQUEST_BYTES
from rollout_envs.listening import Listener
from rollout_transports.messages import encode
from rollout_transports.wire.routes import Request

from .connection import close_frame, text_frame

_MOST_HEAD_BYTES = 2**16
_TO_ASK = 30
_TO_LEAVE = 2
_ACCEPTS_AT_ONCE = 64


def http_reply(status: int, body: bytes, headers: Mapping[str, str] | None = None) -> bytes:
    if status == HTTPStatus.SWITCHING_PROTOCOLS:
        fields = {"upgrade": "websocket", "connection": "upgrade", **(headers or {})}
    else:
        fields = {"content-type": "application/json", **(headers or {})}
        fields |= {"content-length": str(len(body)), "connection": "close"}
    lines = [f"HTTP/1.1 {status} {http.client.responses.get(status, '')}"]
    lines += [f"{name}: {value}" for name, value in fields.items()]
    return "\r\n".join([*lines, "", ""]).encode("latin-1") + body


class Door:
    """`admit` gets each whole request that the listener lets in, with its socket."""

    def __init__(
        self,
        listener: Listener,
        selector: selectors.BaseSelector,
        admit: Callable[[socket.socket, Request], None],
    ) -> None:
        self._listener, self._selector, self._admit = listener, selector, admit
        self._deadlines: dict[socket.socket, float] = {}
        listener.start()
        listener.socket.setblocking(False)
        selector.register(listener.socket, selectors.EVENT_READ, self._accept)

    def expect(self, link: socket.socket, then: Callable[[bytes], None], seconds: float) -> None:
        """Call `then` with what arrives. The socket is closed when it ends, or the time does."""

        def read() -> None:
            data = b""
            with suppress(OSError):
                data = link.recv(_MOST_HEAD_BYTES, socket.MSG_DONTWAIT)
            then(data) if data else self._close(link)

        self._forget(link)
        self._deadlines[link] = time.monotonic() + seconds
        self._selector.register(link, selectors.EVENT_READ, read)

    def hang_up(self, link: socket.socket, last: bytes) -> None:
        """It reads on for a while, since closing on unread data would discard what it sent."""
        with suppress(OSError):
            link.send(last, socket.MSG_DONTWAIT)
            link.shutdown(socket.SHUT_WR)
        self.expect(link, lambda _: None, _TO_LEAVE)

    def answer(self, link: socket.socket, status: int, body: dict[str, Any]) -> None:
        self.hang_up(link, http_reply(status, encode(body)))

    def refuse(self, link: socket.socket, status: int, why: str) -> None:
        self.answer(link, status, {"detail": why})

    def refuse_socket(self, link: socket.socket, error: bytes) -> None:
        """For a WebSocket that has been accepted already."""
        self.hang_up(link, text_frame(error) + close_frame(1000))

    def expire(self) -> None:
        now = time.monotonic()
        for link in [link for link, deadline in self._deadlines.items() if deadline < now]:
            self._close(link)

    def close(self) -> None:
        for link in list(self._deadlines):
            self._close(link)
        if self._listener.socket.fileno() >= 0:
            self._selector.unregister(self._listener.socket)
            self._listener.socket.close()

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                link, _ = self._listener.socket.accept()
            except BlockingIOError:
                return
            except OSError:  # out of descriptors, which a session that ends will mend
                time.sleep(0.01)
                return
            link.setblocking(True)
            with suppress(OSError):
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.expect(link, partial(self._read, link, _Incoming()), _TO_ASK)

    def _read(self, link: socket.socket, incoming: "_Incoming", data: bytes) -> None:
        try:
            for event in incoming.events(data):
                if isinstance(event, h11.Request):
                    self._check(link, incoming)
                elif isinstance(event, h11.EndOfMessage):
                    self._forget(link)
                    return self._admit(link, incoming.whole())
        except h11.RemoteProtocolError as error:  # its own words may quote a secret header
            why = "this is not valid HTTP; check its Host header and its framing"
            if error.error_status_hint == 431:
                why = f"the headers are over {_MOST_HEAD_BYTES:,} bytes"
            self.refuse(link, error.error_status_hint, why)
        except _Refused as refusal:
            self.refuse(link, *refusal.args)

    def _check(self, link: socket.socket, incoming: "_Incoming") -> None:
        """Raise `_Refused` before the body is read, or else ask for it if the client waits."""
        get = incoming.headers.get
        refusal = self._listener.refusal(get("authorization", ""), get("origin"), get("host", ""))
        has_body = int(get("content-length", 0)) or get("transfer-encoding")
        if refusal and (incoming.path != "/health" or has_body):
            raise _Refused(*refusal)
        _require_fitting(int(get("content-length", 0)))
        self._deadlines[link] = time.monotonic() + _TO_ASK
        if incoming.parser.they_are_waiting_for_100_continue:
            with suppress(OSError):
                link.send(b"HTTP/1.1 100 Continue\r\n\r\n", socket.MSG_DONTWAIT)

    def _forget(self, link: socket.socket) -> None:
        if self._deadlines.pop(link, None) is not None:
            self._selector.unregister(link)

    def _close(self, link: socket.socket) -> None:
        self._forget(link)
        link.close()


class _Refused(Exception):
    """Its arguments are the status and the reason."""


class _Incoming:
    """One request, as far as it has arrived."""

    def __init__(self) -> None:
        self.parser = h11.Connection(h11.SERVER, _MOST_HEAD_BYTES)
        self._body = bytearray()

    def events(self, data: bytes) -> Iterator[object]:
        self.parser.receive_data(data)
        while (event := self.parser.next_event()) is not h11.NEED_DATA:
            if isinstance(event, h11.Request):
                self._method = event.method.decode()
                self.path, _, self._query = event.target.decode().partition("?")
                self.headers = {name.decode(): v.decode("latin-1") for name, v in event.headers}
            elif isinstance(event, h11.Data):
                self._body += event.data
                _require_fitting(len(self._body))
            yield event

    def whole(self) -> Request:
        """The request as if it had been sent in one piece."""
        self.headers.pop("expect", None)
        if self.headers.pop("transfer-encoding", None):
            self.headers["content-length"] = str(len(self._body))
        return Request(self._method, self.path, bytes(self._body), self._query, self.headers)


def _require_fitting(size: int) -> None:
    if size > MOST_REQUEST_BYTES:
        raise _Refused(413, f"a request is at most {MOST_REQUEST_BYTES:,} bytes")
