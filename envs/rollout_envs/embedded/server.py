"""A small server that speaks the standard OpenEnv protocol for a builtin env."""

import json
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web
from pydantic import ValidationError

from ..conversation import accept, converse, running, unknown_type
from ..frames import Frame, error_frame, result_frame
from ..listening import listen
from .base import EmbeddedEnv


@asynccontextmanager
async def serve(
    env: type[EmbeddedEnv],
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    max_sessions: int | None = None,
) -> AsyncIterator[str]:
    """Serve `env` on the running loop, and yield its URL."""
    listener = listen(host, port, public=True)
    with listener.socket:
        async with running(_Server(env, max_sessions).app, listener):
            yield listener.url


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
        return await accept(request, self._talk)

    async def _talk(self, socket: web.WebSocketResponse) -> None:
        if self._active == self._max_sessions:
            counts = {"active_sessions": self._active, "max_sessions": self._max_sessions}
            await socket.send_json(error_frame("CAPACITY_REACHED", "the server is full", **counts))
            return
        self._active += 1
        try:
            await converse(socket, _Session(self._env()).answer)
        finally:
            self._active -= 1


class _Session:
    def __init__(self, env: EmbeddedEnv) -> None:
        self._env = env
        self._state: dict[str, Any] = {"episode_id": None, "step_count": 0}
        self._running = False

    async def answer(self, request: Frame) -> Frame:
        try:
            return await self._dispatch(request)
        except ValidationError as error:
            return error_frame(
                "VALIDATION_ERROR", "invalid action", errors=json.loads(error.json())
            )
        except Exception as error:
            return error_frame("EXECUTION_ERROR", str(error))

    async def _dispatch(self, request: Frame) -> Frame:
        match request.get("type"):
            case "reset":
                result = self._env.reset(request.get("data") or {})
                self._state = {"episode_id": str(uuid.uuid4()), "step_count": 0}
            case "step" if not self._running:
                return error_frame("EXECUTION_ERROR", "no episode is running; reset first")
            case "step":
                action = self._env.action_model.model_validate(request.get("data"))
                result = await self._env.step(action)
                self._state["step_count"] += 1
            case "state":
                return {"type": "state", "data": self._state}
            case _:
                return unknown_type(request)
        self._running = not result.done
        return result_frame(result)
