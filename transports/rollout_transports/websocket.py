"""The link over a WebSocket, built on the sans-I/O protocol of `websockets`.

That library handles pings, closes, fragments and violations. Nearly all traffic is a whole text
message in a single read, which is read and written here directly, because the library's generators
would otherwise be the largest cost of a step. So is a normal close, so that most short sessions
never create the library's protocol object.
"""

import asyncio
import os
import socket
import struct
from contextlib import suppress
from functools import cached_property

from websockets.exceptions import PayloadTooBig
from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import Protocol, Side

from .endpoint import Endpoint
from .errors import LinkLost, OutOfMemory, ProtocolError, RolloutError, mark
from .handshake import SILENT_LOGGER
from .link import Link, LinkSettings
from .messages import Kind, invalid_reply, reply_too_big
from .speedups import apply_mask

_WHOLE_TEXT, _WHOLE_BINARY = 0x81, 0x82
_CLOSE = 0x88
_NORMAL_CLOSE = b"\x88\x02\x03\xe8"
STOCK_REQUEST_LIMIT = 16 * 2**20
_CLOSE_TIMEOUT = 3
# Keepalive counts timer ticks, not seconds, so a stall of our own event loop drops no link.
_TICKS = 8
_REJECTED_MESSAGE_CODES = (1002, 1003, 1007, 1008, 1010)

# RFC 6455 5.3 wants masks unpredictable. They are drawn in bulk, to spare a step the system call.
_MASKS = struct.Struct("4s" * 1024)
_masks: list[bytes] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_masks.clear)


class WebSocketLink(Link, asyncio.BufferedProtocol):
    """A `Link` over one WebSocket, which the server ties to one env instance."""

    _first_byte = _WHOLE_TEXT

    def __init__(
        self, endpoint: Endpoint, settings: LinkSettings, open_links: set[Link], buffer: memoryview
    ) -> None:
        super().__init__(endpoint, settings, open_links)
        self._buffer = buffer  # shared by a connector's links: each read is consumed at once
        self._unparsed = 0  # bytes of a message that has not fully arrived
        self._fragments: list[Frame] = []
        self._request_size = 0
        self._silent_ticks = 0
        self._tick: asyncio.TimerHandle | None = None
        self._closed: asyncio.Future[None] | None = None
        self._sent_close = False

    @cached_property
    def _protocol(self) -> Protocol:
        return Protocol(Side.CLIENT, max_size=self._settings.max_reply_bytes, logger=SILENT_LOGGER)

    def use_binary_frames(self) -> None:
        """Send requests as binary messages, and take such replies too."""
        self._first_byte = _WHOLE_BINARY

    def adopt(self, transport: asyncio.Transport, early: bytes) -> None:
        """Take over an upgraded `transport`, from which the bytes in `early` were already read."""
        self._transport = transport
        gone = transport.is_closing()
        if not gone:
            transport.set_protocol(self)
            self._schedule_tick()
        if early:
            self._feed(early)
        if gone:
            self.connection_lost(None)

    async def aclose(self) -> None:
        try:
            if self.error is None and self._receiver is None:
                loop = asyncio.get_running_loop()
                self._closed = loop.create_future()
                if goodbye := self.dialect.goodbye:
                    self._send(_WHOLE_TEXT, goodbye)  # the server frees the slot, then hangs up
                else:
                    self._protocol.send_close(CloseCode.NORMAL_CLOSURE)
                    self._sent_close = True
                    self._flush()
                if self._tick is not None:  # a deadline takes the place of pings
                    self._tick.cancel()
                self._tick = loop.call_later(_CLOSE_TIMEOUT, self.abort)
                await self._closed
        finally:
            if self.error is None:
                self.abort()

    def is_idle_for(self, seconds: float) -> bool:
        return not (self._closed or self._awaits_ping_reply) and super().is_idle_for(seconds)

    def send_keep_awake(self, frame: bytes) -> None:
        """Send a keep-awake frame on an idle link, and drop its reply. A request may follow."""
        self._awaits_ping_reply = True
        self._send(_WHOLE_TEXT, frame)

    def _write(self, kind: Kind, body: bytes) -> None:
        self._send_request(self.dialect.frame(kind, body))

    def _send_request(self, message: bytes) -> None:
        self._request_size = len(message)
        self._send(self._first_byte, message)

    def _send(self, first: int, message: bytes) -> None:
        if (size := len(message)) < 126:
            head = b"%c%c" % (first, 0x80 | size)
        elif size < 2**16:
            head = struct.pack("!BBH", first, 0x80 | 126, size)
        else:
            head = struct.pack("!BBQ", first, 0x80 | 127, size)
        try:
            mask = _masks.pop()
        except IndexError:
            mask, *spare = _MASKS.unpack(os.urandom(_MASKS.size))
            _masks.extend(spare)
        self._transport.write(head + mask + apply_mask(message, mask))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._silent_ticks = 0
        data = self._buffer[:nbytes].tobytes()
        if nbytes > 4 and data[0] == self._first_byte and not self._unparsed:
            size = data[1]
            start, size = (4, data[2] << 8 | data[3]) if size == 126 else (2, size)
            if data[1] < 127 and start + size == nbytes and size <= self._settings.max_reply_bytes:
                self._receive(data[start:])
                return
        if data == _NORMAL_CLOSE and not (self._unparsed or self._sent_close):
            self._send(_CLOSE, data[2:])
            self._fail(self._why_closed(CloseCode.NORMAL_CLOSURE))
        else:
            self._feed(data)

    def connection_lost(self, exc: Exception | None) -> None:
        if isinstance(exc, MemoryError):
            self._fail(OutOfMemory())
        elif self.error is None:
            self._fail(self._why_closed(CloseCode.ABNORMAL_CLOSURE))

    def _feed(self, data: bytes) -> None:
        self._unparsed += len(data)
        try:
            self._protocol.receive_data(data)
            self._flush()
            for frame in self._protocol.events_received():
                assert isinstance(frame, Frame)
                self._handle(frame)
        except MemoryError as error:
            self._fail_to_read(error)
        if isinstance(self._protocol.parser_exc, MemoryError):
            self._fail_to_read(self._protocol.parser_exc)
        elif isinstance(self._protocol.parser_exc, PayloadTooBig):
            self._fail(reply_too_big(self._settings.max_reply_bytes))
        elif self._protocol.parser_exc is not None:
            self._fail(invalid_reply(f"breaks WebSocket framing ({self._protocol.parser_exc})"))

    def _handle(self, frame: Frame) -> None:
        if frame.opcode is Opcode.BINARY and self._first_byte == _WHOLE_TEXT:
            self._fail(invalid_reply("is a binary frame"))
        elif frame.opcode is Opcode.CLOSE:
            assert self._protocol.close_rcvd is not None
            self._fail(self._why_closed(self._protocol.close_rcvd.code))
        elif frame.opcode in (Opcode.PING, Opcode.PONG):
            self._unparsed -= _wire_size(frame)
            self._note_sign_of_life()
        else:
            self._fragments.append(frame)
            if frame.fin:
                fragments, self._fragments = self._fragments, []
                self._unparsed -= sum(map(_wire_size, fragments))
                self._receive(b"".join(each.data for each in fragments))

    def _why_closed(self, code: int) -> RolloutError:
        # A server that hangs up in the middle of a huge request may never deliver its 1009.
        oversized = self._receiver is not None and self._request_size > STOCK_REQUEST_LIMIT
        if code == CloseCode.MESSAGE_TOO_BIG or oversized:
            return request_too_big(self._request_size)
        if code in _REJECTED_MESSAGE_CODES:
            return ProtocolError(f"the server closed with {code:d}, rejecting what it was sent")
        return LinkLost(f"the link dropped (close code {code:d})", close_code=int(code))

    def _flush(self) -> None:
        data = b"".join(self._protocol.data_to_send())
        if data and not self._transport.is_closing():
            self._transport.write(data)

    def _schedule_tick(self) -> None:
        if keepalive := self._settings.keepalive:
            self._tick = asyncio.get_running_loop().call_later(keepalive / _TICKS, self._on_tick)

    def _on_tick(self) -> None:
        self._silent_ticks += 1
        if self._silent_ticks == 2:  # the first whole tick of silence
            self._protocol.send_ping(b"")
            self._flush()
        if self._silent_ticks < 2 + _TICKS or self.patient:
            self._schedule_tick()
        else:
            lost = LinkLost(f"no answer to a ping in {self._settings.keepalive:g} s")
            mark(lost, "server_silent")
            self._fail(lost)

    def _request_sign_of_life(self) -> None:
        # If the wait is extended while the server is alive, this socket itself must answer.
        if not (self._settings.keepalive or self.server_times_steps):
            return super()._request_sign_of_life()
        self._protocol.send_ping(b"")
        self._flush()

    def _disconnect(self) -> None:
        if self._tick is not None:
            self._tick.cancel()
        if self._closed is not None and not self._closed.done():
            self._closed.set_result(None)
        if not self._transport.is_closing():
            # Closing alone sends nothing while a forked child also holds the socket.
            wrapper = self._transport.get_extra_info("socket")
            with suppress(OSError):
                try:
                    if wrapper:
                        wrapper.shutdown(socket.SHUT_RDWR)
                except (TypeError, AttributeError):  # uvloop's wrapper has no shutdown
                    with wrapper.dup() as duplicate:
                        duplicate.shutdown(socket.SHUT_RDWR)
            self._transport.abort()


def request_too_big(size: int) -> ProtocolError:
    return ProtocolError(
        f"the server refused a request of {size:,} bytes as too big; send a smaller action (the "
        "stock limit is 16 MiB, and Modal's 2 MiB)"
    )


def _wire_size(frame: Frame) -> int:
    size = len(frame.data)
    return size + (2 if size < 126 else 4 if size < 2**16 else 10)
