"""The server's end of a client's connection: HTTP responses, and a WebSocket with blocking I/O.

`websockets` parses every frame except the kind that makes up nearly all traffic: a whole text
message in a single read.
"""

import http.client
import socket
import struct
from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager, suppress
from io import BytesIO
from typing import Any

from websockets.exceptions import PayloadTooBig, WebSocketException
from websockets.frames import Close, CloseCode, Frame, Opcode
from websockets.utils import accept_key

from rollout_envs.frames import MAX_REQUEST_BYTES
from rollout_transports.messages import encode
from rollout_transports.speedups import apply_mask

MAX_UNANSWERED_PINGS = 3

_READ_BYTES, _FIRST_READ_BYTES = 2**16, 4096
_pack_head = struct.Struct("!BBH").pack
_WHOLE_TEXT, _WHOLE_BINARY = 0x81, 0x82
_PING_OR_PONG = (b"\x89", b"\x8a")
_ATOMIC_WRITE_BYTES = 4096  # written in one piece, so no frame of the master's can split it


def http_reply(status: int, body: bytes = b"", headers: Mapping[str, str] | None = None) -> bytes:
    """Return an HTTP response after which the connection closes. Its default type is JSON."""
    fields = {"content-type": "application/json", **(headers or {})}
    return _head(status, fields | {"content-length": str(len(body)), "connection": "close"}) + body


def json_reply(body: dict[str, Any]) -> bytes:
    return http_reply(200, encode(body))


def http_error(status: int, why: str) -> bytes:
    return http_reply(status, encode({"detail": why}))


def upgrade_reply(request_headers: Mapping[str, str], headers: dict[str, str]) -> bytes:
    """Return the response that accepts a WebSocket handshake, with these extra `headers`."""
    key = {"sec-websocket-accept": accept_key(request_headers["sec-websocket-key"])}
    return _head(101, {"upgrade": "websocket", "connection": "upgrade"} | headers | key)


def _head(status: int, headers: Mapping[str, str]) -> bytes:
    lines = [f"HTTP/1.1 {status} {http.client.responses.get(status, '')}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode("latin-1")


def data_frame(message: bytes, first: int = _WHOLE_TEXT) -> bytes:
    if (size := len(message)) < 126:
        return b"%c%c%b" % (first, size, message)
    if size < 2**16:
        return _pack_head(first, 126, size) + message
    return struct.pack("!BBQ", first, 127, size) + message


def close_frame(code: int) -> bytes:
    return Frame(Opcode.CLOSE, Close(code, "").serialize()).serialize(mask=False)


def pong_for(unread: bytes) -> bytes:
    """Return the pong for the last ping in the bytes that a busy worker has yet to read."""
    stream, payload = BytesIO(unread), b""

    def read(size: int) -> bytes:
        if len(data := stream.read(size)) < size:
            raise EOFError
        return data

    with suppress(EOFError, WebSocketException):
        while True:
            frame = _parse_frame(read)
            payload = bytes(frame.data) if frame.opcode is Opcode.PING else payload
    return Frame(Opcode.PONG, payload).serialize(mask=False)


def _parse_frame(read: Callable[[int], bytes]) -> Frame:
    def read_exact(size: int) -> Generator[None, None, bytes]:
        yield from ()
        return read(size)

    try:
        next(Frame.parse(read_exact, mask=True, max_size=MAX_REQUEST_BYTES))
    except StopIteration as parsed:
        frame: Frame = parsed.value
    return frame


class Connection:
    """An open WebSocket that pings after each `ping_interval` seconds of silence.

    Long messages are sent under `write_lock`. `unread` is what an earlier process has already read
    from the socket. Only one that `is_binary` sends and takes binary messages.
    """

    def __init__(
        self,
        link: socket.socket,
        ping_interval: float,
        write_lock: Callable[[], AbstractContextManager[None]],
        unread: bytes = b"",
        is_binary: bool = False,
    ) -> None:
        self.socket = link
        self._first_byte = _WHOLE_BINARY if is_binary else _WHOLE_TEXT
        self._closing_opcodes = (Opcode.CLOSE,) if is_binary else (Opcode.CLOSE, Opcode.BINARY)
        self.wait: Callable[[], bool] | None = None
        """Called before each read to do other work. It returns false if it is time to ping."""
        self._write_lock = write_lock
        self._unread = bytearray(unread)
        for option, seconds in (
            (socket.SO_RCVTIMEO, ping_interval),
            (socket.SO_SNDTIMEO, ping_interval * MAX_UNANSWERED_PINGS),
        ):
            with suppress(OSError):  # it has been shut down already
                timeout = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
                link.setsockopt(socket.SOL_SOCKET, option, timeout)

    def messages(self) -> Generator[bytes | None, bytes, None]:
        """Yield each message, and be sent its reply. Yield `None` when the connection has ended.

        With a process for each session, every call and every attribute misses the processor's
        caches. So a usual message is read and written here, from local variables.
        """
        data, unread, first = bytearray(_FIRST_READ_BYTES), self._unread, self._first_byte
        read_into, send_all, unmask = self.socket.recv_into, self.socket.sendall, apply_mask
        while True:
            request, count, silences = None, 0, 0
            if not unread:
                try:
                    if self.wait is None or self.wait():
                        count = read_into(data)
                    else:
                        silences = 1
                except EOFError:
                    break
                except OSError as error:  # any other cause is met again by the next read
                    silences = int(isinstance(error, BlockingIOError))
                if count > 8 and data[0] == first and 0x80 <= (size := data[1]) < 0xFF:
                    start, size = (8, data[2] << 8 | data[3]) if size == 0xFE else (6, size - 0x80)
                    if start + size == count:
                        request = unmask(data[start:count], data[start - 4 : start])
            if request is None and (request := self._receive(data[:count], silences)) is None:
                break
            reply = yield request
            try:
                if (size := len(reply)) < 126:
                    send_all(b"%c%c%b" % (first, size, reply))
                elif size <= _ATOMIC_WRITE_BYTES:
                    send_all(_pack_head(first, 126, size) + reply)
                else:
                    with self._write_lock():
                        send_all(data_frame(reply, first))
            except OSError:
                self.shut_down(socket.SHUT_RDWR)  # which the next read finds
        yield None

    def unread_from(self, message: bytes) -> bytes:
        """Return the `unread` that makes a new connection receive `message` and what follows."""
        return Frame(Opcode.TEXT, message).serialize(mask=True) + self._unread

    def shut_down(self, how: int = socket.SHUT_WR) -> None:
        """End the connection. Closing the socket would not, since the master holds it too."""
        with suppress(OSError):
            self.socket.shutdown(how)

    def _receive(self, begun: bytearray, silences: int) -> bytes | None:
        """Return the message that starts with these bytes, or `None` if the connection ends."""
        try:
            self._unread += begun or (b"" if self._unread else self._read_some(silences))
            return self._parse_message()
        except WebSocketException as error:
            too_big = isinstance(error, PayloadTooBig)
            self._write(close_frame(CloseCode.MESSAGE_TOO_BIG if too_big else 1002))
        except (OSError, EOFError):
            pass
        return None

    def _write(self, data: bytes) -> None:
        try:
            self.socket.sendall(data)
        except OSError:
            self.shut_down(socket.SHUT_RDWR)  # which the next read finds

    def _read_some(self, silences: int = 0) -> bytes:
        while silences <= MAX_UNANSWERED_PINGS:
            if silences:
                self._write(Frame(Opcode.PING, b"").serialize(mask=False))
            with suppress(BlockingIOError):
                if self.wait is None or self.wait():
                    if data := self.socket.recv(_READ_BYTES):
                        return data
                    break
            silences += 1
        raise EOFError

    def _read(self, size: int) -> bytes:
        while len(self._unread) < size:
            self._unread += self._read_some()
        data = bytes(self._unread[:size])
        del self._unread[:size]
        return data

    def _parse_message(self) -> bytes | None:
        message, whole = bytearray(), False
        # A ping that came with the request is answered now, since the master cannot see it.
        while not whole or self._unread.startswith(_PING_OR_PONG):
            frame = _parse_frame(self._read)
            if frame.opcode is Opcode.PING:
                self._write(Frame(Opcode.PONG, frame.data).serialize(mask=False))
            elif frame.opcode in self._closing_opcodes:
                self._write(close_frame(1000 if frame.opcode is Opcode.CLOSE else 1003))
                return None
            elif frame.opcode is not Opcode.PONG:
                message += frame.data
                whole = frame.fin
                if len(message) > MAX_REQUEST_BYTES:
                    raise PayloadTooBig(len(message), MAX_REQUEST_BYTES)
        return bytes(message)
