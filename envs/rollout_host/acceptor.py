"""Accepts connections in the master, reads their HTTP requests, and closes those that are over."""

import selectors
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import h11

from rollout_envs.frames import MAX_REQUEST_BYTES
from rollout_envs.listening import Listener
from rollout_transports.wire.routes import Request

from .connection import http_error

_MAX_HEADER_BYTES = 2**16
_REQUEST_TIMEOUT = 30  # seconds for the headers to arrive, and again for the body
_LINGER = 2  # seconds for a client to read its last reply
_ACCEPTS_AT_ONCE = 64
_TOO_LARGE = 413, f"a request is at most {MAX_REQUEST_BYTES:,} bytes"


@dataclass
class _PartialRequest:
    parser: h11.Connection
    head: Request = field(init=False)
    body: bytearray = field(default_factory=bytearray)


class Acceptor:
    """Owns the sockets that belong to no worker. It never blocks, whatever a client does.

    `on_request` is given each complete request that the listener allows, and takes its socket.
    """

    def __init__(
        self, listener: Listener, on_request: Callable[[socket.socket, Request], None]
    ) -> None:
        self._listener, self._on_request = listener, on_request
        kind = getattr(selectors, "EpollSelector", selectors.PollSelector)  # no fork has a kqueue
        self.selector: selectors.BaseSelector = kind()
        """Everything that the master waits for, each with the function to call as its data."""
        self._deadlines: dict[socket.socket, float] = {}
        listener.start()
        listener.socket.setblocking(False)
        self.selector.register(listener.socket, selectors.EVENT_READ, self._accept)

    def watch(self, link: socket.socket, on_data: Callable[[bytes], None], seconds: float) -> None:
        """Call `on_data` with what arrives. Close the socket at its end, or after `seconds`."""

        def read() -> None:
            data = b""
            with suppress(OSError):
                data = link.recv(_MAX_HEADER_BYTES, socket.MSG_DONTWAIT)
            on_data(data) if data else self._close(link)

        self._unwatch(link)
        self._deadlines[link] = time.monotonic() + seconds
        self.selector.register(link, selectors.EVENT_READ, read)

    def finish(self, link: socket.socket, last: bytes) -> None:
        """Send the last bytes, and close a little later. Closing on unread data would drop them."""
        with suppress(OSError):
            link.send(last, socket.MSG_DONTWAIT)
            link.shutdown(socket.SHUT_WR)
        self.watch(link, lambda _: None, _LINGER)

    def close_expired(self) -> None:
        now = time.monotonic()
        for link in [link for link, deadline in self._deadlines.items() if deadline < now]:
            self._close(link)

    def close(self) -> None:
        for link in list(self._deadlines):
            self._close(link)
        if self._listener.socket.fileno() >= 0:
            self.selector.unregister(self._listener.socket)
            self._listener.socket.close()

    def detach(self) -> None:
        """Close a fork's copies. To unregister them would change the master's epoll too."""
        self.selector.close()
        for each in self._listener.socket, *self._deadlines:
            each.close()

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                link, _ = self._listener.socket.accept()
            except BlockingIOError:
                return
            except OSError:  # out of descriptors, until a session ends
                time.sleep(0.01)
                return
            link.setblocking(True)
            with suppress(OSError):
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            request = _PartialRequest(h11.Connection(h11.SERVER, _MAX_HEADER_BYTES))
            self.watch(link, partial(self._read, link, request), _REQUEST_TIMEOUT)

    def _read(self, link: socket.socket, request: _PartialRequest, data: bytes) -> None:
        request.parser.receive_data(data)
        refusal = None
        try:
            while not refusal and (event := request.parser.next_event()) is not h11.NEED_DATA:
                if isinstance(event, h11.Request):
                    refusal = self._read_head(link, request, event)
                elif isinstance(event, h11.Data):
                    request.body += event.data
                    refusal = _TOO_LARGE if len(request.body) > MAX_REQUEST_BYTES else None
                else:
                    return self._deliver(link, request.head, bytes(request.body))
        except h11.RemoteProtocolError as error:  # its message may quote a secret header
            why = "this is not valid HTTP; check its Host header and its framing"
            if error.error_status_hint == 431:
                why = f"the headers are over {_MAX_HEADER_BYTES:,} bytes"
            refusal = error.error_status_hint, why
        if refusal:
            self.finish(link, http_error(*refusal))

    def _read_head(
        self, link: socket.socket, request: _PartialRequest, event: h11.Request
    ) -> tuple[int, str] | None:
        """Return the status and reason to refuse the request with, or else wait for its body."""
        path, _, query = event.target.decode().partition("?")
        headers = {name.decode(): value.decode("latin-1") for name, value in event.headers}
        request.head = Request(event.method.decode(), path, b"", query, headers)
        get, length = headers.get, int(headers.get("content-length", 0))
        refusal = self._listener.refusal(get("authorization", ""), get("origin"), get("host", ""))
        if refusal and (path != "/health" or length or get("transfer-encoding")):
            return refusal
        if length > MAX_REQUEST_BYTES:
            return _TOO_LARGE
        self._deadlines[link] = time.monotonic() + _REQUEST_TIMEOUT
        if request.parser.they_are_waiting_for_100_continue:
            with suppress(OSError):
                link.send(b"HTTP/1.1 100 Continue\r\n\r\n", socket.MSG_DONTWAIT)
        return None

    def _deliver(self, link: socket.socket, head: Request, body: bytes) -> None:
        """Pass a request on as if it had been sent in one piece."""
        headers = {name: value for name, value in (head.headers or {}).items() if name != "expect"}
        if headers.pop("transfer-encoding", None):
            headers["content-length"] = str(len(body))
        self._unwatch(link)
        self._on_request(link, replace(head, body=body, headers=headers))

    def _unwatch(self, link: socket.socket) -> None:
        if self._deadlines.pop(link, None) is not None:
            self.selector.unregister(link)

    def _close(self, link: socket.socket) -> None:
        self._unwatch(link)
        link.close()
