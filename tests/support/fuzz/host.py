"""Damaged requests at a real host. It must refuse them with no crash and no traceback."""

import os
import socket
from contextlib import asynccontextmanager, suppress

from tests.support.hosts import hosting

from .damage import damaged, spoilt_json
from .frames import framed

_CALL = {"id": 1, "method": "tools/call", "params": {"name": "t", "arguments": {}}}
_CALL["jsonrpc"] = "2.0"
_FRAMES = [
    {"type": "reset", "data": {"seed": 1, "episode_id": "e"}},
    {"type": "step", "data": {"say": "hi", "metadata": {}}},
    {"type": "state"},
    {"type": "mcp", "data": _CALL},
    {"type": "get", "data": {"path": "/grade"}},
    {"type": "close"},
]
_UPGRADE = "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
_UPGRADE += "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
_HEADERS = ["Rollout-Keep", "Rollout-Session", "Rollout-Replies", "Rollout-Step-Timeout", "Origin"]
_VALUES = ["1", "", "-1", "nan", "inf", "1e999", "9" * 5000, "é", "http://[", "x y"]
_PATHS = ["/mcp", "/schema", "/health", "/ws", "/ws?session_id=%ff", "/e/tasks", "/%", "//["]


class Quiet:
    def reset(self, **arguments):
        return {}

    def step(self, action: dict):
        return {"fields": len(action)}, 1.0, False


def _request(draw):
    named = draw.choices(_HEADERS, k=draw.choice([0, 0, 1, 2]))
    headers = "Host: 127.0.0.1\r\n" + "".join(f"{it}: {draw.choice(_VALUES)}\r\n" for it in named)
    if draw.random() < 0.25:
        body = spoilt_json(_CALL, draw, 0.15)
        line = f"{draw.choice(['POST', 'POST', 'GET', 'DELETE'])} {draw.choice(_PATHS)} HTTP/1.1"
        return damaged(
            f"{line}\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body, draw
        )
    path = draw.choice(["/ws"] * 6 + _PATHS)
    return damaged(f"GET {path} HTTP/1.1\r\n{headers}{_UPGRADE}\r\n".encode(), draw)


def _converse(port, draw):
    heard = b""
    with socket.create_connection(("127.0.0.1", port), timeout=30) as link:
        with suppress(ConnectionError):
            link.sendall(request := _request(draw))
            if request.endswith(f"{_UPGRADE}\r\n".encode()):
                heard = link.recv(2**16)
                for frame in [_FRAMES[0], *draw.choices(_FRAMES[:5] * 4 + _FRAMES, k=8)]:
                    link.sendall(framed(spoilt_json(frame, draw, 0.1, _FRAMES), draw, mask=True))
                link.sendall(damaged(framed(b'{"type":"close"}', draw, mask=True), draw))
        with suppress(OSError):
            link.shutdown(socket.SHUT_WR)
        with suppress(ConnectionError):
            while data := link.recv(2**16):
                heard += data
    return heard


@asynccontextmanager
async def fuzzer():
    with hosting("local:tests.support.fuzz.host:Quiet", "--grace", 0.2) as host:
        os.set_blocking(errors := host.process.stderr.fileno(), False)

        async def once(draw):
            heard, said = _converse(int(host.url.rpartition(":")[2]), draw), b""
            with suppress(BlockingIOError):
                said = os.read(errors, 2**20)
            assert b"Traceback" not in said, said.decode()
            assert b"CRASHED" not in heard and host.process.poll() is None
            return heard[9:12].decode() or "hung up"

        yield once
