"""Serves one of an app's own WebSocket routes, such as `/harness`, as its own server would."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from websockets.asyncio.connection import Connection
from websockets.exceptions import ConnectionClosed
from websockets.protocol import State
from websockets.server import ServerProtocol

from rollout_envs.frames import MAX_REQUEST_BYTES
from rollout_transports.wire.routes import Request

from . import tracebacks
from .asgi import RunningApp
from .connection import http_reply, upgrade_reply
from .instance import Instance


def serve_socket(
    link: socket.socket, handshake: Request, app: RunningApp | Instance, on_end: Callable[[], None]
) -> None:
    """Answer the handshake as the app decides, and return when its handler does.

    `on_end` is called when the socket closes, which may be long before that.
    """
    with suppress(OSError):
        if isinstance(app, RunningApp):
            app.loop.run(_AppSocket(link, handshake, on_end).serve(app))
        else:
            link.sendall(http_reply(403))


class _AppSocket:
    """Passes messages between a client's WebSocket and the app's ASGI handler."""

    def __init__(self, link: socket.socket, handshake: Request, on_end: Callable[[], None]) -> None:
        self._link, self._handshake, self._on_end = link, handshake, on_end
        self._headers = handshake.headers or {}
        self._connection: Connection | None = None
        self._connect_sent = self._ended = False

    async def serve(self, app: RunningApp) -> None:
        scope = app.scope("websocket", self._handshake.path, self._handshake.query, self._headers)
        offered = self._headers.get("sec-websocket-protocol", "")
        scope["subprotocols"] = offered.replace(",", " ").split()
        if await app.probe(self._handshake) in (401, 403):
            return await self._end(403)
        try:
            await app.app(scope, self._receive, self._send)
        except Exception as error:
            if not self._ended:  # many handlers leave a disconnection uncaught
                tracebacks.show(error)
            await self._end(500, 1011)
        else:
            await self._end(403)

    async def _receive(self) -> dict[str, Any]:
        if not self._connect_sent:
            self._connect_sent = True
            return {"type": "websocket.connect"}
        if self._connection is None:
            return {"type": "websocket.disconnect", "code": 1006}
        try:
            data = await self._connection.recv()
        except ConnectionClosed:
            self._mark_ended()
            return {"type": "websocket.disconnect", "code": self._connection.close_code}
        return {"type": "websocket.receive", "text" if isinstance(data, str) else "bytes": data}

    async def _send(self, message: dict[str, Any]) -> None:
        if message["type"] == "websocket.accept":
            await self._accept(message)
        elif message["type"] == "websocket.send" and self._connection:
            data = message["bytes"] if message.get("text") is None else message["text"]
            try:
                await self._connection.send(data)
            except ConnectionClosed:
                raise ConnectionResetError from None  # ASGI asks for an OSError
        else:
            await self._end(403, message.get("code") or 1000, message.get("reason") or "")

    async def _accept(self, message: dict[str, Any]) -> None:
        extra = {n.decode(): value.decode("latin-1") for n, value in message.get("headers") or ()}
        if chosen := message.get("subprotocol"):
            extra["sec-websocket-protocol"] = chosen
        self._link.sendall(upgrade_reply(self._headers, extra))
        protocol = ServerProtocol(state=State.OPEN, max_size=MAX_REQUEST_BYTES)
        loop = asyncio.get_running_loop()
        _, connection = await loop.connect_accepted_socket(
            partial(Connection, protocol), self._link
        )
        connection.start_keepalive()
        self._connection, self._closing = connection, loop.create_task(connection.wait_closed())
        self._closing.add_done_callback(lambda _: self._mark_ended())

    async def _end(self, status: int, code: int = 1000, reason: str = "") -> None:
        """Close the socket with the `code`, or refuse it with the `status` if it is not open."""
        with suppress(OSError):
            if self._connection:
                await self._connection.close(code, reason)
            elif not self._ended:
                self._link.sendall(http_reply(status))
        self._mark_ended()

    def _mark_ended(self) -> None:
        self._ended = True
        self._on_end()
