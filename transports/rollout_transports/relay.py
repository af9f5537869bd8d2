"""`FaultRelay`: a proxy that drops, delays and silences traffic, to test recovery."""

import asyncio
import random
import re
import struct
from collections import Counter, deque
from collections.abc import Collection
from contextlib import suppress
from typing import Literal, Self, TypeAlias, get_args

import anyio
from websockets.exceptions import ProtocolError as BadCloseCode
from websockets.frames import Close, Frame, Opcode

from .address import Address
from .concurrency import TaskOwner
from .endpoint import Endpoint, tls_context
from .errors import UsageError
from .keep_awake import KEEP_AWAKE_ID
from .loop_thread import LoopThread
from .speedups import apply_mask

Fault: TypeAlias = Literal["before", "after", "idle", "blackhole"]

_CONNECTION_ERRORS = (OSError, EOFError, ValueError, asyncio.LimitOverrunError)


class FaultRelay:
    """A proxy on loopback that injects network faults. Use its `url` in place of `target`.

    Open it with `async with`, or with `with` to give it a thread of its own. `rate`, `faults`,
    `close_code` and `delay` may be changed while it runs. `requests` counts the requests so far,
    and `injected` the faults of each kind.

    Args:
        target: The server to pass WebSocket and HTTP traffic to.
        rate: The share of requests that meet a fault, from 0 to 1.
        faults: The kinds to draw from. `"before"` cuts the link before the server sees the request.
            `"after"` cuts it in place of the reply. `"idle"` cuts it after the reply. `"blackhole"`
            leaves it open, but passes nothing more, not even pings.
        close_code: The WebSocket close code to send before a cut, if any.
        delay: The seconds by which each request is held back.
        seed: The seed of the draws.

    Raises:
        UsageError: An argument is bad.
    """

    def __init__(
        self,
        target: str | Endpoint,
        *,
        rate: float = 0.0,
        faults: Collection[Fault] = ("before", "after", "idle"),
        close_code: int | None = None,
        delay: float = 0.0,
        seed: int = 0,
    ) -> None:
        if not 0 <= rate <= 1:
            raise UsageError(f"the fault rate is {rate}; use a share from 0 to 1, such as 0.02")
        _check_faults(faults, close_code)
        endpoint = target if isinstance(target, Endpoint) else Endpoint(target)
        self.rate, self.faults, self.close_code, self.delay = rate, faults, close_code, delay
        self.url = ""
        self.requests = 0
        self.injected: Counter[Fault] = Counter()
        self._upstream, self._tls = endpoint.address, tls_context(endpoint)
        self._random = random.Random(seed)
        self._planned: deque[Fault | None] = deque()
        self._pipes: set[_Pipe] = set()
        self._tasks = TaskOwner()
        self._thread: LoopThread | None = None

    @property
    def connections(self) -> int:
        """How many clients are connected now."""
        return len(self._pipes)

    def plan(self, *faults: Fault | None) -> None:
        """Set the fault for each of the next requests, in order. `None` lets one through."""
        _check_faults([fault for fault in faults if fault] or ["idle"], None)
        self._planned.extend(faults)

    def cut(self, close_code: int | None = None) -> None:
        """Cut every open link now."""
        _check_faults(["idle"], close_code)

        def cut_all() -> None:
            for pipe in list(self._pipes):
                pipe.cut(close_code)

        self._thread.call(cut_all) if self._thread else cut_all()

    def blackhole(self) -> None:
        """Silence every open link now. New links still work."""
        for pipe in list(self._pipes):
            pipe.silent = True

    async def __aenter__(self) -> Self:
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0, backlog=4096)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._server.close()
        for pipe in list(self._pipes):
            pipe.abort()
        await self._tasks.aclose()

    def __enter__(self) -> Self:
        self._thread = LoopThread.holding(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        assert self._thread is not None
        self._thread.close()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        pipe = _Pipe(self, reader, writer)
        if not self._server.is_serving():
            pipe.abort()
            return
        self._pipes.add(pipe)
        self._tasks.spawn(pipe.run()).add_done_callback(lambda _: self._pipes.discard(pipe))

    def _draw_fault(self) -> Fault | None:
        self.requests += 1
        fault: Fault | None = None
        if self._planned:
            fault = self._planned.popleft()
        elif self._random.random() < self.rate:
            fault = self._random.choice(sorted(self.faults))
        if fault:
            self.injected[fault] += 1
        return fault


def _check_faults(faults: Collection[Fault], close_code: int | None) -> None:
    if not faults or not set(faults) <= set(get_args(Fault)):
        raise UsageError(f"faults is {faults!r}; give a list drawn from {get_args(Fault)}")
    try:
        _close_frame(close_code or 1000)
    except BadCloseCode:
        raise UsageError(
            f"{close_code} cannot be sent as a close code; for 1006 give None"
        ) from None


class _Pipe:
    """One client's connection, and the matching connection to the server."""

    def __init__(
        self, relay: FaultRelay, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.silent = False
        self._relay = relay
        self._from_client, self._to_client = reader, writer
        self._to_server: asyncio.StreamWriter | None = None
        self._upgraded = False
        self._fault: Fault | None = None  # the fault for the coming reply

    async def run(self) -> None:
        relay = self._relay
        try:
            with suppress(*_CONNECTION_ERRORS):
                request = await _read_request(self._from_client, relay._upstream)
                from_server, self._to_server = await asyncio.open_connection(
                    relay._upstream.host, relay._upstream.port, ssl=relay._tls
                )
                async with anyio.create_task_group() as both:
                    both.start_soon(self._pass_requests, request, self._to_server)
                    await self._pass_replies(from_server)
                self._to_client.close()
                await self._to_client.wait_closed()
        finally:
            self.abort()

    def cut(self, close_code: int | None) -> None:
        if close_code and self._upgraded:
            self._send(self._to_client, _close_frame(close_code))
        self._to_client.close()  # after what it has been given, so that an idle cut loses no reply
        if self._to_server:
            self._to_server.transport.abort()

    def abort(self) -> None:
        for writer in filter(None, (self._to_client, self._to_server)):
            with suppress(AttributeError):  # what a transport raises once it has closed itself
                writer.transport.abort()

    def _send(self, writer: asyncio.StreamWriter, data: bytes) -> None:
        if not (self.silent or writer.is_closing()):
            writer.write(data)

    async def _pass_requests(self, request: bytes, to_server: asyncio.StreamWriter) -> None:
        websocket = _is_upgrade(request)
        with suppress(*_CONNECTION_ERRORS):
            while True:
                # Handshakes, pings and GETs do not change the env, so they get no fault.
                changes_env = _ends_message(request) or request.startswith(b"POST ")
                if changes_env and not _is_keep_awake(request):
                    await self._inject_fault()
                self._send(to_server, request)
                request = await (
                    _read_frame(self._from_client)
                    if websocket
                    else _read_request(self._from_client, self._relay._upstream)
                )
        if not self.silent:  # the server then keeps the slot until its own pings fail
            to_server.close()

    async def _inject_fault(self) -> None:
        self._fault = self._relay._draw_fault()
        if self._relay.delay:
            await anyio.sleep(self._relay.delay)
        if self._fault == "before":
            self.cut(self._relay.close_code)
        self.silent |= self._fault == "blackhole"

    async def _pass_replies(self, from_server: asyncio.StreamReader) -> None:
        with suppress(*_CONNECTION_ERRORS):
            while True:
                data = await (_read_frame if self._upgraded else _read_response)(from_server)
                fault = self._fault if not self._upgraded or _ends_message(data) else None
                self._upgraded |= data.startswith(b"HTTP/1.1 101")
                if fault != "after":
                    self._send(self._to_client, data)
                if fault in ("after", "idle"):
                    self.cut(self._relay.close_code)
        if not self.silent:  # a blackhole hides even the server's hanging up
            self._to_client.close()


async def _read_head(reader: asyncio.StreamReader) -> tuple[bytes, int | None]:
    head = await reader.readuntil(b"\r\n\r\n")
    length = re.search(rb"(?im)^content-length: *(\d+)", head)
    return head, int(length[1]) if length else None


async def _read_response(reader: asyncio.StreamReader) -> bytes:
    """Read one HTTP response. After a 101, the reader is at the first WebSocket frame."""
    response, length = await _read_head(reader)
    if re.search(rb"(?im)^transfer-encoding: *chunked", response):
        parts, size = [response], -1
        while size:
            line = await reader.readline()
            size = int(line.partition(b";")[0], 16)
            parts += [line, await reader.readexactly(size + 2)]
        return b"".join(parts)
    if length is None and response[9:12] not in (b"101", b"204", b"304"):
        return response + await reader.read()
    return response + await reader.readexactly(length or 0)


async def _read_request(reader: asyncio.StreamReader, upstream: Address) -> bytes:
    """Read one HTTP request, and readdress it to the server behind the relay."""
    head, length = await _read_head(reader)
    body = await reader.readexactly(length or 0)
    method, target, rest = head.split(b" ", 2)
    path, _, query = target.decode("latin-1").partition("?")
    query = "&".join(filter(None, [upstream.query, query]))
    target = (upstream.prefix + path + (query and f"?{query}")).encode("latin-1")
    rest = re.sub(rb"(?im)^host:[^\r]*", b"Host: " + upstream.authority.encode(), rest)
    return b" ".join([method, target, rest]) + body


def _is_upgrade(request: bytes) -> bool:
    return re.search(rb"(?im)^upgrade: *websocket", request.partition(b"\r\n\r\n")[0]) is not None


async def _read_frame(reader: asyncio.StreamReader) -> bytes:
    head = await reader.readexactly(2)
    size, masked = head[1] & 0x7F, head[1] & 0x80
    if size >= 126:
        extended = await reader.readexactly(2 if size == 126 else 8)
        head, [size] = head + extended, struct.unpack("!H" if size == 126 else "!Q", extended)
    return head + await reader.readexactly(size + (4 if masked else 0))


def _ends_message(frame: bytes) -> bool:
    return frame[0] & 0x88 == 0x80  # final, and not a control frame


def _is_keep_awake(request: bytes) -> bool:
    """Return whether a frame or a POST only keeps a session awake. Such a frame is short."""
    is_short_frame = request[0] == 0x81 and request[1] & 0x7F < 126
    text = apply_mask(request[6:], request[2:6]) if is_short_frame else request[-200:]
    return KEEP_AWAKE_ID.encode() in text


def _close_frame(code: int) -> bytes:
    return Frame(Opcode.CLOSE, Close(code, "").serialize()).serialize(mask=False)
