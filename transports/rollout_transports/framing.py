"""Just enough HTTP and WebSocket for a relay to see where each message ends."""

import asyncio
import re
import struct

from websockets.frames import Close, Frame, Opcode

from .address import Address
from .keep_awake import NUDGE_ID
from .speedups import apply_mask


async def _read_head(reader: asyncio.StreamReader) -> tuple[bytes, int | None]:
    head = await reader.readuntil(b"\r\n\r\n")
    length = re.search(rb"(?im)^content-length: *(\d+)", head)
    return head, int(length[1]) if length else None


async def read_response(reader: asyncio.StreamReader) -> bytes:
    """One HTTP response. After a 101 the reader is at the first frame."""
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


async def read_request(reader: asyncio.StreamReader, upstream: Address) -> bytes:
    """One HTTP request, addressed to the server behind the relay."""
    head, length = await _read_head(reader)
    body = await reader.readexactly(length or 0)
    method, target, rest = head.split(b" ", 2)
    path, _, query = target.decode("latin-1").partition("?")
    query = "&".join(filter(None, [upstream.query, query]))
    target = (upstream.prefix + path + (query and f"?{query}")).encode("latin-1")
    rest = re.sub(rb"(?im)^host:[^\r]*", b"Host: " + upstream.authority.encode(), rest)
    return b" ".join([method, target, rest]) + body


def is_upgrade(request: bytes) -> bool:
    return re.search(rb"(?im)^upgrade: *websocket", request.partition(b"\r\n\r\n")[0]) is not None


async def read_frame(reader: asyncio.StreamReader) -> bytes:
    """One frame, exactly as it came."""
    head = await reader.readexactly(2)
    size, masked = head[1] & 0x7F, head[1] & 0x80
    if size >= 126:
        extended = await reader.readexactly(2 if size == 126 else 8)
        head, [size] = head + extended, struct.unpack("!H" if size == 126 else "!Q", extended)
    return head + await reader.readexactly(size + (4 if masked else 0))


def ends_message(frame: bytes) -> bool:
    return frame[0] & 0x88 == 0x80  # final, and not a control frame


def is_nudge(request: bytes) -> bool:
    """Whether a frame or a POST only keeps a session awake. Such a frame is a short one."""
    is_short_frame = request[0] == 0x81 and request[1] & 0x7F < 126
    text = apply_mask(request[6:], request[2:6]) if is_short_frame else request[-200:]
    return NUDGE_ID.encode() in text


def close_frame(code: int) -> bytes:
    return Frame(Opcode.CLOSE, Close(code, "").serialize()).serialize(mask=False)
