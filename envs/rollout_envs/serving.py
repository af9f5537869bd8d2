"""The server's side of the standard protocol on aiohttp, for the builtin envs and the gateway."""

import asyncio
import json
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import TypeAlias

from aiohttp import WSMessage, WSMsgType, web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from rollout_transports.concurrency import TaskOwner, uninterrupted
from rollout_transports.errors import ProtocolError
from rollout_transports.messages import decode

from .frames import INVALID_JSON, MAX_REQUEST_BYTES, Frame, error_frame
from .listening import BACKLOG, Listener

_READ_AHEAD = 4

_logger = logging.getLogger(__name__)
# aiohttp logs a malformed request by quoting it, and it may hold the token.
_logger.addFilter(lambda it: not (it.exc_info and isinstance(it.exc_info[1], HttpProcessingError)))

FrameHandler: TypeAlias = Callable[[Frame], Awaitable[Frame | bytes]]
"""A function from a request to its reply, which may be encoded already."""


@asynccontextmanager
async def running(app: web.Application, listener: Listener) -> AsyncIterator[None]:
    """Serve an app to the clients that the listener allows. A disconnect cancels a handler."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        get = request.headers.get
        refusal = listener.refusal(get("Authorization", ""), get("Origin"), get("Host", ""))
        if refusal and (refusal[0], request.path) != (401, "/health"):
            return error_response(*refusal)
        return await handler(request)

    app.middlewares.insert(0, guard)
    runner = web.AppRunner(
        app, access_log=None, logger=_logger, handler_cancellation=True, shutdown_timeout=0.1
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener.socket, backlog=BACKLOG).start()
        yield
    finally:
        await uninterrupted(runner.cleanup())


def error_response(status: int, message: str) -> web.Response:
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return web.json_response({"detail": message}, status=status, headers=headers)


async def serve_websocket(
    request: web.Request,
    handle: Callable[[web.WebSocketResponse], Awaitable[None]],
    *,
    heartbeat: float | None = None,
    headers: Mapping[str, str] | None = None,
) -> web.StreamResponse:
    """Accept a WebSocket, pass it to `handle`, and then close it."""
    socket = web.WebSocketResponse(
        max_msg_size=MAX_REQUEST_BYTES, compress=False, heartbeat=heartbeat
    )
    socket.headers.update(headers or {})
    with suppress(ConnectionError):
        await socket.prepare(request)
        await handle(socket)
        await socket.close()
        return socket
    return web.Response()  # the client has gone, so nothing is sent


async def answer_frames(
    socket: web.WebSocketResponse, answer: FrameHandler, *, overlap: float = math.inf
) -> None:
    """Answer each frame in turn until the client closes, which cancels an answer under way.

    A frame that arrives over `overlap` seconds after one that is still unanswered also ends the
    session. Its sender has given up on the first, and would mistake each reply for the next one.
    """
    inbox: asyncio.Queue[WSMessage] = asyncio.Queue(_READ_AHEAD)
    pending_since = math.inf

    async def read() -> str | None:  # a task of its own, so that pings are answered during a step
        async for message in socket:
            if message.type is WSMsgType.ERROR:
                break
            if monotonic() - pending_since > overlap:
                return "a request came before the last was answered; connect again and reset"
            await inbox.put(message)
        return None

    async def reply() -> str | None:
        nonlocal pending_since
        while (message := await inbox.get()).type is WSMsgType.TEXT:
            pending_since = monotonic()
            if (frame := await _reply_to(message.data, answer)) is None:
                return None
            pending_since = math.inf
            text = frame if isinstance(frame, bytes) else json.dumps(frame).encode()
            await socket.send_frame(text, WSMsgType.TEXT)
        return "send text frames"

    tasks = TaskOwner()
    both = [tasks.spawn(read()), tasks.spawn(reply())]
    try:
        await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await tasks.aclose()
        ends = [task.exception() or task.result() for task in both if not task.cancelled()]
    for end in filter(None, ends):
        if isinstance(end, BaseException):
            raise end
        await socket.send_json(error_frame("SESSION_ERROR", end))


async def _reply_to(text: str, answer: FrameHandler) -> Frame | bytes | None:
    try:
        request = decode(text.encode())
    except ProtocolError:
        return INVALID_JSON
    return None if request.get("type") == "close" else await answer(request)
