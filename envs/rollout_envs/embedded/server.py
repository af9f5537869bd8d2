"""A small server that speaks the standard OpenEnv protocol for a builtin env."""

import asyncio
import json
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from typing import Any

from aiohttp import WSMessage, WSMsgType, web
from pydantic import ValidationError

from rollout_transports.concurrency import TaskOwner, uninterrupted
from rollout_transports.errors import ProtocolError, UsageError
from rollout_transports.messages import decode

from .base import EmbeddedEnv

_MAX_REQUEST_BYTES = 16 * 2**20


@asynccontextmanager
async def serve(
    env: type[EmbeddedEnv],
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    max_sessions: int | None = None,
) -> AsyncIterator[str]:
    """Serve `env` on the running loop, and yield its URL."""
    runner = web.AppRunner(
        _Server(env, max_sessions).app,
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=0.1,
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=4096).start()
        except OSError as error:
            raise UsageError(
                f"cannot listen on {host}:{port} ({error.strerror}); choose another host or port"
            ) from None
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
    finally:
        await uninterrupted(runner.cleanup())


def _error(code: str, message: str, **details: Any) -> dict[str, Any]:
    return {"type": "error", "data": {"message": message, "code": code, **details}}


class _Server:
    def __init__(self, env: type[EmbeddedEnv], max_sessions: int | None) -> None:
        self._env = env
        self._max_sessions = max_sessions
        self._active = 0
        self.app = web.Application()
        self.app.router.add_get("/health", self._health)
        self.app.router.add_get("/schema", self._schema)
        self.app.router.add_get("/ws", self._socket)

    async def _health(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "healthy"})

    async def _schema(self, request: web.Request) -> web.Response:
        action, anything = self._env.action_model.model_json_schema(), {"type": "object"}
        return web.json_response({"action": action, "observation": anything, "state": anything})

    async def _socket(self, request: web.Request) -> web.StreamResponse:
        socket = web.WebSocketResponse(max_msg_size=_MAX_REQUEST_BYTES, compress=False)
        with suppress(ConnectionError):
            await socket.prepare(request)
            if self._active == self._max_sessions:
                counts = {"active_sessions": self._active, "max_sessions": self._max_sessions}
                await socket.send_json(_error("CAPACITY_REACHED", "the server is full", **counts))
            else:
                await self._converse(socket)
            await socket.close()
            return socket
        return web.Response()  # the client has gone, so nothing is sent

    async def _converse(self, socket: web.WebSocketResponse) -> None:
        session, reading = _Session(self._env()), TaskOwner()
        inbox: asyncio.Queue[WSMessage | None] = asyncio.Queue(1)

        async def read() -> None:  # apart from the steps, since it is reading that answers pings
            with suppress(ConnectionError):
                async for message in socket:
                    await inbox.put(message)
            await inbox.put(None)

        self._active += 1
        try:
            reading.spawn(read())
            while (message := await inbox.get()) and message.type is WSMsgType.TEXT:
                if (reply := await session.answer(message.data)) is None:
                    break
                await socket.send_json(reply)
            if message and message.type is WSMsgType.BINARY:
                await socket.send_json(_error("SESSION_ERROR", "send text frames"))
        finally:
            self._active -= 1
            await reading.aclose()


class _Session:
    def __init__(self, env: EmbeddedEnv) -> None:
        self._env = env
        self._state: dict[str, Any] = {"episode_id": None, "step_count": 0}
        self._running = False

    async def answer(self, text: str) -> dict[str, Any] | None:
        """The reply to one frame, or `None` to close."""
        try:
            return await self._dispatch(decode(text.encode()))
        except ProtocolError:
            return _error("INVALID_JSON", "send one JSON object per frame")
        except ValidationError as error:
            return _error("VALIDATION_ERROR", "invalid action", errors=json.loads(error.json()))
        except Exception as error:
            return _error("EXECUTION_ERROR", str(error))

    async def _dispatch(self, request: dict[str, Any]) -> dict[str, Any] | None:
        match request.get("type"):
            case "reset":
                result = self._env.reset(request.get("data") or {})
                self._state = {"episode_id": str(uuid.uuid4()), "step_count": 0}
            case "step" if not self._running:
                return _error("EXECUTION_ERROR", "no episode is running; reset first")
            case "step":
                action = self._env.action_model.model_validate(request.get("data"))
                result = await self._env.step(action)
                self._state["step_count"] += 1
            case "state":
                return {"type": "state", "data": self._state}
            case "close":
                return None
            case other:
                return _error("UNKNOWN_TYPE", f"unknown message type: {other}")
        self._running = not result.done
        return {"type": "observation", "data": asdict(result)}
