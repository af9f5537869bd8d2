"""TLS over an asyncio connection, with no read buffer of its own.

asyncio's TLS gives every connection a buffer of 256 KiB and has no option to change that. The rest
of a session takes about a tenth as much, so thousands of sessions would mostly hold empty buffers.
"""

import asyncio
import ssl
from typing import Any, cast


class TlsTransport(asyncio.Transport, asyncio.BufferedProtocol):
    """The client's end of TLS: a protocol to the TCP transport, and a transport to `protocol`.

    It reads through the buffer of `protocol`, which must consume each read at once. The protocol's
    `connection_made` is called after the handshake, and a TLS error goes to its `connection_lost`.
    Only the transport methods that a WebSocket link calls are implemented.
    """

    def __init__(
        self, protocol: asyncio.BufferedProtocol, context: ssl.SSLContext, host: str
    ) -> None:
        self._protocol = protocol
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self._is_established = False
        self._error: Exception | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._tcp = cast(asyncio.Transport, transport)
        self.buffer_updated(0)  # which starts the handshake

    def get_buffer(self, sizehint: int) -> memoryview:
        return cast(memoryview, self._protocol.get_buffer(sizehint))

    def buffer_updated(self, nbytes: int) -> None:
        self._incoming.write(self.get_buffer(-1)[:nbytes])
        while size := self._decrypt_into(buffer := self.get_buffer(-1)):
            self._protocol.buffer_updated(size)
            if size < len(buffer) or self.is_closing():
                return

    def connection_lost(self, exc: Exception | None) -> None:
        protocol, self._protocol = self._protocol, asyncio.BufferedProtocol()  # ends the cycle
        protocol.connection_lost(self._error or exc)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        try:
            while (written := self._tls.write(data)) < len(data):
                data = memoryview(data)[written:]
        except ssl.SSLError as error:
            self._fail(error)
        self._flush()

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = cast(asyncio.BufferedProtocol, protocol)

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._tcp.get_extra_info(name, default)

    def is_closing(self) -> bool:
        return self._tcp.is_closing()

    def abort(self) -> None:
        self._tcp.abort()

    def _decrypt_into(self, buffer: memoryview) -> int:
        """Fill `buffer` with as much plain text as has arrived, and return its length."""
        size = 0
        try:
            if not self._is_established:
                self._tls.do_handshake()
                self._is_established = True
                self._protocol.connection_made(self)
            while size < len(buffer):
                # With a buffer, `read` returns a count, which its type stub does not say.
                count = cast(int, self._tls.read(len(buffer) - size, cast(Any, buffer[size:])))
                if not count:  # the server has ended the TLS session
                    self.abort()
                    break
                size += count
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            self._fail(error)
        self._flush()
        return size

    def _fail(self, error: ssl.SSLError) -> None:
        self._error = self._error or error.with_traceback(None)
        self._flush()  # the alert that tells the server why
        self.abort()

    def _flush(self) -> None:
        if (data := self._outgoing.read()) and not self.is_closing():
            self._tcp.write(data)
