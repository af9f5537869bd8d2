"""The master's sockets that no worker has: it reads their HTTP request, or sees them off."""

import http.client
import io
import selectors
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import Any

from rollout_transports.messages import encode
from rollout_transports.wire.routes import Request

from ..frames import MOST_REQUEST_BYTES
from ..listening import Listener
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
            self.expect(link, partial(self._read_head, link, bytearray()), _TO_ASK)

    def _read_head(self, link: socket.socket, so_far: bytearray, data: bytes) -> None:
        so_far += data
        if (end := so_far.find(b"\r\n\r\n", max(len(so_far) - len(data) - 3, 0))) < 0:
            if len(so_far) > _MOST_HEAD_BYTES:
                self.refuse(link, 431, f"the headers are over {_MOST_HEAD_BYTES:,} bytes")
            return
        try:
            request, size = _parse_head(bytes(so_far[:end]))
        except (ValueError, http.client.HTTPException):
            return self.refuse(link, 400, "this is not HTTP with a Content-Length")
        get = (request.headers or {}).get
        refusal = self._listener.refusal(get("authorization", ""), get("origin"), get("host", ""))
        if refusal and request.path != "/health":
            return self.refuse(link, *refusal)
        if size > (0 if refusal else MOST_REQUEST_BYTES):
            return self.refuse(link, 413, f"a request is at most {MOST_REQUEST_BYTES:,} bytes")
        body = bytearray()

        def read_body(data: bytes) -> None:
            body.extend(data)
            if len(body) >= size:
                self._forget(link)
                self._admit(link, replace(request, body=bytes(body[:size])))

        self.expect(link, read_body, _TO_ASK)
        read_body(bytes(so_far[end + 4 :]))

    def _forget(self, link: socket.socket) -> None:
        if self._deadlines.pop(link, None) is not None:
            self._selector.unregister(link)

    def _close(self, link: socket.socket) -> None:
        self._forget(link)
        link.close()


def _parse_head(head: bytes) -> tuple[Request, int]:
    """With the length of its body."""
    line, _, rest = head.partition(b"\r\n")
    method, target, _ = line.decode("ascii").split(" ")
    parsed = http.client.parse_headers(io.BytesIO(rest + b"\r\n\r\n"))
    headers = {name.lower(): str(value) for name, value in parsed.items()}
    if (size := int(headers.get("content-length", 0))) < 0 or "transfer-encoding" in headers:
        raise ValueError
    path, _, query = target.partition("?")
    return Request(method, path, None, query, headers), size
