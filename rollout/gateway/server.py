"""The gateway's server and its routes."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from rollout_envs import frames
from rollout_envs.frames import MAX_REQUEST_BYTES, Frame
from rollout_envs.listening import Listener
from rollout_envs.serving import answer_frames, error_response, running, serve_websocket
from rollout_transports import hosting
from rollout_transports.concurrency import TaskOwner, uninterrupted
from rollout_transports.connector import Connector
from rollout_transports.endpoint import redact
from rollout_transports.errors import ProtocolError, RolloutError
from rollout_transports.events import log
from rollout_transports.messages import decode

from ..pool.env_settings import EnvSettings
from ..pool.pool import Pool
from ..pool.retries import ask_with_retries
from .clients import Clients
from .passthrough import passthrough_settings

_HEARTBEAT = 120  # a client that has been silent this long has half as long to answer a ping
_PIPELINING = 1.0  # seconds; a client that sends frames ahead leaves less than this between them
_MAX_CLIENTS = 65_536
_PROXY_STATUSES = (401, 403, 407, 429, 502, 503, 504)
_ENV_NAME = r"/{env:\w[\w.-]*}"
_UNKNOWN_SESSION = "unknown session_id; a session ends with its socket, so make another"


@asynccontextmanager
async def serve(
    settings: EnvSettings, listener: Listener, *, yield_after: float | None
) -> AsyncIterator[Pool]:
    """Run the gateway on the current event loop, and yield the pool behind it.

    A client that is idle for `yield_after` seconds after `done` loses its env to one that waits.
    `None` means 1 s, except that a client keeps an env that may be counting its resets.
    """
    stack = AsyncExitStack()
    try:
        pool = await stack.enter_async_context(Pool.from_settings(passthrough_settings(settings)))
        upstream, clients = _Upstream(pool), Clients(pool, yield_after)
        stack.push_async_callback(upstream.aclose)
        stack.push_async_callback(clients.aclose)
        if not await upstream.is_up():
            log(endpoint=settings.label).warning("no_answer_yet", advice="check the address")
        listener.start()
        await stack.enter_async_context(running(_Routes(settings, clients, upstream).app, listener))
        yield pool
    finally:
        await uninterrupted(stack.aclose())


@web.middleware
async def _report_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RolloutError as error:
        return error_response(502, f"behind the gateway, {error.message}")


class _Upstream:
    """The servers behind the gateway, for requests such as for the schema or the tasks."""

    def __init__(self, pool: Pool) -> None:
        context = pool.context
        self._pool, self._settings = pool, context.settings
        self._servers = [Connector(each, context.settings.links) for each in context.endpoints]
        self._has_answered = False
        self._rotation = itertools.cycle(self._servers)

    async def is_up(self) -> bool:
        """Return whether any server answers, without waiting for those that are silent."""
        tasks = TaskOwner()
        try:
            for up in asyncio.as_completed([tasks.spawn(each.is_up()) for each in self._servers]):
                if await up:
                    return True
            return False
        finally:
            await tasks.aclose()

    async def health(self, request: web.Request) -> web.Response:
        if await self.is_up():
            return web.json_response({"status": "healthy"})
        return web.json_response({"status": "no server answers behind the gateway"}, status=503)

    async def schema(self, request: web.Request) -> web.Response:
        if self._settings.is_standard:
            return await self.forward(request)
        schema = await self._pool.schema()
        return web.json_response(schema) if schema else error_response(404, "the env has no schema")

    async def forward(self, request: web.Request) -> web.Response:
        """Forward a request that changes nothing, trying each server in turn."""
        body = await request.read() if request.method == "POST" else None
        rotation = itertools.cycle(self._servers)
        return await ask_with_retries(
            self._settings.retry,
            lambda: self._send(next(rotation), request.path, body),
            answered=self._has_answered,
        )

    async def forward_once(self, path: str, body: bytes) -> web.Response:
        return await self._send(next(self._rotation), path, body)

    async def aclose(self) -> None:
        for server in self._servers:
            await server.aclose()

    async def _send(self, server: Connector, path: str, body: bytes | None) -> web.Response:
        """Forward a request. No header passes in either direction, except the reply's type."""
        reply = await server.http.fetch(path, body, server.settings.reply_timeout)
        self._has_answered = True
        if reply.status in _PROXY_STATUSES or 300 <= reply.status < 400:
            raise server.http.rejection(reply)
        content = reply.body
        if reply.status != 200 or path == "/mcp":  # error pages often echo the request
            content = redact(server.endpoint, content.decode(errors="replace")).encode()
        is_json = "json" in reply.headers.get("content-type", "")
        kind = "application/json" if is_json else "text/plain"
        return web.Response(status=reply.status, body=content, content_type=kind)


class _Routes:
    def __init__(self, settings: EnvSettings, clients: Clients, upstream: _Upstream) -> None:
        self._clients, self._upstream = clients, upstream
        self._headers = {hosting.STEP_TIMEOUT: f"{settings.links.reply_timeout:g}"}
        self.app = web.Application(middlewares=[_report_errors], client_max_size=MAX_REQUEST_BYTES)
        router = self.app.router
        router.add_get("/ws", self._socket)
        router.add_post("/mcp", self._mcp)
        router.add_get("/health", upstream.health)
        router.add_get("/schema", upstream.schema)
        for path in "/metadata", "/openapi.json", "/list_environments", f"{_ENV_NAME}/splits":
            router.add_get(path, upstream.forward)
        router.add_post(_ENV_NAME + "/{_:num_tasks|tasks|task|task_range}", upstream.forward)
        router.add_route("*", "/{_:reset|step|state}", self._refuse_stateless)

    async def _refuse_stateless(self, request: web.Request) -> web.Response:
        return error_response(400, "plain HTTP cannot carry an episode; use the WebSocket at /ws")

    async def _socket(self, request: web.Request) -> web.StreamResponse:
        handle = partial(self._handle_socket, request.query.get("session_id"))
        return await serve_websocket(request, handle, heartbeat=_HEARTBEAT, headers=self._headers)

    async def _handle_socket(self, session_id: str | None, socket: web.WebSocketResponse) -> None:
        client = self._clients.find(session_id) if session_id else self._clients.add()
        if client is None or client.has_socket:
            message = "that session has a socket already" if client else _UNKNOWN_SESSION
            await socket.send_json(frames.error_frame("SESSION_ERROR", message))
            return
        client.has_socket = True
        try:
            await answer_frames(socket, client.answer, overlap=_PIPELINING)
        finally:
            await self._clients.remove(client)

    async def _mcp(self, request: web.Request) -> web.Response:
        try:
            call = decode(body := await request.read())
        except ProtocolError:
            return web.json_response(frames.rpc_error({}, frames.NOT_JSON, "send one JSON object"))
        method, session_id = call.get("method"), frames.session_id_in(call)
        if session_id or method in (frames.CREATE_SESSION, frames.CLOSE_SESSION):
            return web.json_response(await self._call_in_session(call, session_id))
        if method == "tools/list":  # the server builds an env for the one call
            return await self._upstream.forward(request)
        return await self._upstream.forward_once("/mcp", body)

    async def _call_in_session(self, call: Frame, session_id: object) -> Frame:
        if call.get("method") == frames.CREATE_SESSION:
            if len(self._clients.by_id) >= _MAX_CLIENTS:
                why = "there are too many sessions; close some"
                return frames.rpc_error(call, frames.SERVER_ERROR, why)
            return frames.rpc_result(call, {"session_id": self._clients.add().id})
        if (client := self._clients.find(session_id)) is None:
            return frames.rpc_error(call, frames.BAD_PARAMS, _UNKNOWN_SESSION)
        if call.get("method") == frames.CLOSE_SESSION:
            await self._clients.remove(client)
            return frames.rpc_result(call, {"session_id": client.id, "closed": True})
        match await client.answer({"type": "mcp", "data": call}):
            case {"type": "mcp", "data": dict(reply)}:
                return reply
            case {"data": {"code": code, "message": message}}:
                return frames.rpc_error(call, frames.SERVER_ERROR, f"{code}: {message}")
        raise AssertionError("a call is answered by an mcp frame or an error frame")
