"""The server's end of a WebSocket, with blocking I/O.

`websockets` parses every frame but the one that makes up nearly all traffic: a whole text message
in a single read.
"""

import socket
import struct
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, suppress
from io import BytesIO

from websockets.exceptions import PayloadTooBig, WebSocketException
from websockets.frames import Close, CloseCode, Frame, Opcode

from rollout_envs.frames import MOST_REQUEST_BYTES
from rollout_transports.speedups import apply_mask

PINGS = 3
"""A client that leaves this many unanswered has gone."""

_READ = 2**16
_WHOLE_TEXT = 0x81
_ONE_WRITE = 4096  # the kernel takes this much whole, so no frame of the master's can split it


def text_frame(message: bytes) -> bytes:
    if (size := len(message)) < 126:
        return b"\x81%c%b" % (size, message)
    if size < 2**16:
        return struct.pack("!BBH", _WHOLE_TEXT, 126, size) + message
    return struct.pack("!BBQ", _WHOLE_TEXT, 127, size) + message


def close_frame(code: int) -> bytes:
    return Frame(Opcode.CLOSE, Close(code, "").serialize()).serialize(mask=False)


def pong_for(unread: bytes) -> bytes:
    """The answer to the last ping in what a busy worker has yet to read."""
    stream, payload = BytesIO(unread), b""

    def read(size: int) -> bytes:
        if len(data := stream.read(size)) < size:
            raise EOFError
        return data

    with suppress(EOFError, WebSocketException):
        while True:
            frame = _parse(read)
            payload = bytes(frame.data) if frame.opcode is Opcode.PING else payload
    return Frame(Opcode.PONG, payload).serialize(mask=False)


def _parse(read: Callable[[int], bytes]) -> Frame:
    def read_exact(size: int) -> Generator[None, None, bytes]:
        yield from ()
        return read(size)

    try:
        next(Frame.parse(read_exact, mask=True, max_size=MOST_REQUEST_BYTES))
    except StopIteration as parsed:
        frame: Frame = parsed.value
    return frame


class Connection:
    """It pings after each `patience` seconds of silence."""

    def __init__(
        self,
        link: socket.socket,
        patience: float,
        writing: Callable[[], AbstractContextManager[None]],
        unread: bytes = b"",
    ) -> None:
        self.socket = link
        self.wait: Callable[[], bool] | None = None
        """Does other work until the socket can be read, and is false if `patience` ran out."""
        self._writing = writing
        self._unread = bytearray(unread)
        for option, seconds in (
            (socket.SO_RCVTIMEO, patience),
            (socket.SO_SNDTIMEO, patience * PINGS),
        ):
            with suppress(OSError):  # it has been shut down already
                timeout = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
                link.setsockopt(socket.SOL_SOCKET, option, timeout)

    def receive(self) -> bytes | None:
        """The next message, or `None` if the link is gone."""
        try:
            if not self._unread:
                data = self._read_some()
                if len(data) > 8 and data[0] == _WHOLE_TEXT:
                    size = data[1] - 0x80
                    start, size = (8, data[2] << 8 | data[3]) if size == 126 else (6, size)
                    if 0x80 <= data[1] < 0xFF and start + size == len(data):
                        return apply_mask(data[start:], data[start - 4 : start])
                self._unread += data
            return self._parse_message()
        except WebSocketException as error:
            too_big = isinstance(error, PayloadTooBig)
            self._write(close_frame(CloseCode.MESSAGE_TOO_BIG if too_big else 1002))
        except (OSError, EOFError):
            pass
        return None

    def unread_from(self, message: bytes) -> bytes:
        """Return what a new connection must begin with to receive the latest message again."""
        return Frame(Opcode.TEXT, message).serialize(mask=True) + self._unread

    def send(self, message: bytes) -> None:
        if len(message) <= _ONE_WRITE:
            self._write(text_frame(message))
        else:
            with self._writing():
                self._write(text_frame(message))

    def hang_up(self, how: int = socket.SHUT_WR) -> None:
        """Closing is not enough, since the master holds the socket too."""
        with suppress(OSError):
            self.socket.shutdown(how)

    def _write(self, data: bytes) -> None:
        try:
            self.socket.sendall(data)
        except OSError:
            self.hang_up(socket.SHUT_RDWR)  # which the next read finds

    def _read_some(self) -> bytes:
        silences = 0
        while True:
            try:
                if self.wait is None or self.wait():
                    if data := self.socket.recv(_READ):
                        return data
                    raise EOFError
            except BlockingIOError:
                pass
            if (silences := silences + 1) > PINGS:
                raise EOFError
            self._write(Frame(Opcode.PING, b"").serialize(mask=False))

    def _read(self, size: int) -> bytes:
        while len(self._unread) < size:
            self._unread += self._read_some()
        data = bytes(self._unread[:size])
        del self._unread[:size]
        return data

    def _parse_message(self) -> bytes | None:
        message, whole = bytearray(), False
        # A ping that came with the request is answered now, since the master cannot see it.
        while not whole or self._unread[:1] == b"\x89":
            frame = _parse(self._read)
            if frame.opcode is Opcode.PING:
                self._write(Frame(Opcode.PONG, frame.data).serialize(mask=False))
            elif frame.opcode in (Opcode.CLOSE, Opcode.BINARY):
                self._write(close_frame(1000 if frame.opcode is Opcode.CLOSE else 1003))
                return None
            elif frame.opcode is not Opcode.PONG:
                message += frame.data
                whole = frame.fin
                if len(message) > MOST_REQUEST_BYTES:
                    raise PayloadTooBig(len(message), MOST_REQUEST_BYTES)
        return bytes(message)
