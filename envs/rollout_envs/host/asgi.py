"""Calls an ASGI app in this process, with no server between."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import unquote

from rollout_transports.messages import Response
from rollout_transports.wire.routes import Request

from .event_loop import PARKED, LazyLoop

_HEADERS = {"host": "localhost", "content-type": "application/json"}


class Conversation:
    """One call of the app, which goes on until either side ends it."""

    def __init__(self, app: Any, scope: dict[str, Any]) -> None:
        self._sent: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        self._received: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()
        self.task = asyncio.create_task(app(scope, self._sent.get, self._received.put))
        self.task.add_done_callback(lambda _: self._received.put_nowait(None))

    def send(self, kind: str, **fields: Any) -> None:
        self._sent.put_nowait({"type": kind, **fields})

    async def receive(self) -> dict[str, Any] | None:
        """`None` once the app has returned. Raises what it raised."""
        if (message := await self._received.get()) is None:
            self._received.put_nowait(None)
            self.task.result()
        return message


class RunningApp:
    """An app between its start-up and shut-down handlers, which may build its env.

    `show` is for the errors that its own server would have logged.
    """

    def __init__(self, app: Any, loop: LazyLoop, show: Callable[[Exception], None]) -> None:
        self._app, self._show = app, show
        self._state: dict[str, Any] = {}
        loop.hold(self._lifespan())

    async def fetch(self, request: Request) -> Response:
        """Background tasks are done when it returns."""
        scope = self._scope("http", request.path, request.query, request.headers or {})
        call = Conversation(self._app, scope | {"method": request.method})
        call.send("http.request", body=request.body or b"")
        status, headers, parts = 500, list[tuple[bytes, bytes]](), []
        try:
            while message := await call.receive():
                status, headers = message.get("status", status), message.get("headers", headers)
                parts.append(message.get("body", b""))
        except Exception as error:
            self._show(error)
            if status >= 500:  # otherwise it came after the reply
                parts = [f"{type(error).__name__}: {error}".encode(errors="replace")]
        named = [(name.decode().lower(), value.decode("latin-1")) for name, value in headers]
        cookies = (value.partition(";")[0] for name, value in named if name == "set-cookie")
        return Response(
            status, b"".join(parts), dict(named), dict(e.partition("=")[::2] for e in cookies)
        )

    async def get(self, path: str) -> tuple[int, bytes]:
        route, _, query = path.partition("?")
        response = await self.fetch(Request("GET", route, query=query))
        return response.status, response.body

    async def connect(self, path: str) -> Conversation:
        call = Conversation(self._app, self._scope("websocket", path, "", {}))
        call.send("websocket.connect")
        await call.receive()
        return call

    def _scope(self, kind: str, path: str, query: str, given: Mapping[str, str]) -> dict[str, Any]:
        headers = _HEADERS | {name.lower(): value for name, value in given.items()}
        return {
            "type": kind,
            "asgi": {"version": "3.0"},
            "http_version": "1.1",
            "scheme": "http" if kind == "http" else "ws",
            "path": unquote(path),
            "raw_path": path.encode(),
            "root_path": "",
            "query_string": query.encode(),
            "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
            "client": ("127.0.0.1", 0),
            "server": ("localhost", 80),
            "subprotocols": [],
            "state": dict(self._state),
        }

    @asynccontextmanager
    async def _lifespan(self) -> AsyncIterator[None]:
        scope = {"type": "lifespan", "asgi": {"version": "3.0"}, "state": self._state}
        call, answer = Conversation(self._app, scope), None
        call.task.set_name(PARKED)
        call.send("lifespan.startup")
        with suppress(Exception):  # which is how an app says that it has no such handlers
            answer = await call.receive()
        if answer and answer["type"].endswith("failed"):
            await call.task
            raise RuntimeError(answer.get("message"))
        yield
        call.send("lifespan.shutdown")
        with suppress(Exception):
            await call.receive()
