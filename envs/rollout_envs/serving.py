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

from .frames import MOST_REQUEST_BYTES, Frame, error_frame
from .listening import BACKLOG, Listener

_READ_AHEAD = 4

_logger = logging.getLogger(__name__)
# aiohttp logs a malformed request by quoting it, and it may hold the token.
_logger.addFilter(lambda it: not (it.exc_info and isinstance(it.exc_info[1], HttpProcessingError)))

Answerer: TypeAlias = Callable[[Frame], Awaitable[Frame | bytes]]
"""From a request to its reply, which may be JSON already."""


@asynccontextmanager
async def running(app: web.Application, listener: Listener) -> AsyncIterator[None]:
    """Serve those whom the listener lets in. A handler is cancelled when its client goes."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        get = request.headers.get
        refusal = listener.refusal(get("Authorization", ""), get("Origin"), get("Host", ""))
        if refusal and (refusal[0], request.path) != (401, "/health"):
            return refuse(*refusal)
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


def refuse(status: int, words: str) -> web.Response:
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return web.json_response({"detail": words}, status=status, headers=headers)


async def accept(
    request: web.Request,
    talk: Callable[[web.WebSocketResponse], Awaitable[None]],
    *,
    heartbeat: float | None = None,
    headers: Mapping[str, str] | None = None,
) -> web.StreamResponse:
    """Open a WebSocket, `talk` on it, and close it."""
    socket = web.WebSocketResponse(
        max_msg_size=MOST_REQUEST_BYTES, compress=False, heartbeat=heartbeat
    )
    socket.headers.update(headers or {})
    with suppress(ConnectionError):
        await socket.prepare(request)
        await talk(socket)
        await socket.close()
        return socket
    return web.Response()  # the client has gone, so nothing is sent


async def converse(
    socket: web.WebSocketResponse, answer: Answerer, *, patience: float = math.inf
) -> None:
    """Answer each frame in turn until the client closes, which cancels an answer under way.

    So does a frame that comes over `patience` seconds after one that is still unanswered. Its
    sender has given up on that one, and would take each reply for the next request's.
    """
    inbox: asyncio.Queue[WSMessage] = asyncio.Queue(_READ_AHEAD)
    asked = math.inf

    async def read() -> str | None:  # apart from the answers, since reading answers the pings
        async for message in socket:
            if message.type is WSMsgType.ERROR:
                break
            if monotonic() - asked > patience:
                return "a request came before the last was answered; connect again and reset"
            await inbox.put(message)
        return None

    async def reply() -> str | None:
        nonlocal asked
        while (message := await inbox.get()).type is WSMsgType.TEXT:
            asked = monotonic()
            if (frame := await _reply_to(message.data, answer)) is None:
                return None
            asked = math.inf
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


async def _reply_to(text: str, answer: Answerer) -> Frame | bytes | None:
    try:
        request = decode(text.encode())
    except ProtocolError:
        return error_frame("INVALID_JSON", "send one JSON object per frame, at most 200 deep")
    return None if request.get("type") == "close" else await answer(request)


def unknown_type(request: Frame) -> Frame:
    return error_frame("UNKNOWN_TYPE", f"unknown message type: {request.get('type')!s:.200}")
