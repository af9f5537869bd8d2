"""A small server that speaks the standard OpenEnv protocol for a builtin env."""

import json
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from aiohttp import web
from pydantic import ValidationError

from ..frames import Frame, error_frame, result_frame, schema_reply, unknown_type
from ..listening import listen
from ..serving import answer_frames, running, serve_websocket
from .base import BuiltinEnv


@asynccontextmanager
async def serve(
    env: type[BuiltinEnv],
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    max_sessions: int | None = None,
) -> AsyncIterator[str]:
    """Serve `env` on the running loop, and yield its URL."""
    active = 0

    async def health(request: web.Request) -> web.Response:
        return web.json_response({"status": "healthy"})

    async def schema(request: web.Request) -> web.Response:
        return web.json_response(schema_reply(env.action_model.model_json_schema()))

    async def handle(socket: web.WebSocketResponse) -> None:
        nonlocal active
        if active == max_sessions:
            counts = {"active_sessions": active, "max_sessions": max_sessions}
            await socket.send_json(error_frame("CAPACITY_REACHED", "the server is full", **counts))
            return
        active += 1
        try:
            await answer_frames(socket, _Session(env()).answer)
        finally:
            active -= 1

    app = web.Application()
    app.router.add_get("/health", health)
    app.router.add_get("/schema", schema)
    app.router.add_get("/ws", partial(serve_websocket, handle=handle))
    listener = listen(host, port, public=True)
    with listener.socket:
        async with running(app, listener):
            yield listener.url


class _Session:
    def __init__(self, env: BuiltinEnv) -> None:
        self._env = env
        self._state: dict[str, Any] = {"episode_id": None, "step_count": 0}
        self._running = False

    async def answer(self, request: Frame) -> Frame:
        try:
            return await self._dispatch(request)
        except ValidationError as error:
            problems = json.loads(error.json())
            return error_frame("VALIDATION_ERROR", "invalid action", errors=problems)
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
            case other:
                return unknown_type(other)
        self._running = not result.done
        return result_frame(result)
