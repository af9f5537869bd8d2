"""Calls an ASGI app in this process, with no server between.

The app sees the client's own headers and address, so its own access checks still apply.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from rollout_transports.errors import AuthFailed
from rollout_transports.messages import Response
from rollout_transports.wire.routes import Request

from . import tracebacks
from .event_loop import IDLE_TASK, LazyLoop
from .shim import openenv_parts, replacing_socket_handlers

_CONNECTION_HEADERS = ("accept", "connection", "content-", "rollout-", "sec-websocket-", "upgrade")
_REFUSED = "the env's app refused this client; send the token that it requires"


@dataclass(frozen=True)
class Caller:
    """Who a client is, as far as its address and its first request show."""

    request: Request
    address: tuple[str, int]

    @property
    def headers(self) -> dict[str, str]:
        """The headers that describe the client, without those that describe one connection."""
        given = (self.request.headers or {}).items()
        return {name: each for name, each in given if not name.startswith(_CONNECTION_HEADERS)}

    @property
    def identity(self) -> object:
        """A value that differs between any two clients that an app could tell apart."""
        return self.headers, self.request.query, self.address[0]


_LOCAL = Caller(Request("GET", "/ws", headers={"host": "localhost"}), ("127.0.0.1", 0))


class AppCall:
    """One running call of an ASGI app, for a request, a WebSocket or the app's lifespan."""

    def __init__(self, app: Any, scope: dict[str, Any]) -> None:
        self._to_app: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        self._from_app: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()
        self.task = asyncio.create_task(app(scope, self._to_app.get, self._from_app.put))
        self.task.add_done_callback(lambda _: self._from_app.put_nowait(None))

    def send(self, kind: str, **fields: Any) -> None:
        self._to_app.put_nowait({"type": kind, **fields})

    async def receive(self) -> dict[str, Any] | None:
        """Return the app's next message, or `None` once it has returned. Raise what it raised."""
        if (message := await self._from_app.get()) is None:
            self._from_app.put_nowait(None)
            self.task.result()
        return message


class RunningApp:
    """An ASGI app whose start-up handlers have run. It shuts down when the loop is closed."""

    def __init__(self, app: Any, loop: LazyLoop, caller: Caller | None) -> None:
        self.loop, self.app = loop, app
        self.caller = caller or _LOCAL
        self._state: dict[str, Any] = {}
        loop.enter_context(self._lifespan())

    def set_caller(self, caller: Caller | None, *, check: bool) -> None:
        """Send this client's headers and address from now on.

        With `check`, raises `AuthFailed` if the app's middleware or dependencies refuse the client.
        """
        self.caller = caller or _LOCAL
        if check and not self.loop.run_briefly(self._accepts_caller()):
            raise AuthFailed(_REFUSED)

    def answer(self, request: Request) -> Response:
        return self.loop.run(self.fetch(request))

    async def fetch(self, request: Request) -> Response:
        """Send the app an HTTP request, and return the response once its background tasks end."""
        scope = self.scope("http", request.path, request.query, request.headers or {})
        call = AppCall(self.app, scope | {"method": request.method})
        call.send("http.request", body=request.body or b"")
        status, headers, parts = 500, list[tuple[bytes, bytes]](), []
        try:
            while message := await call.receive():
                status, headers = message.get("status", status), message.get("headers", headers)
                parts.append(message.get("body", b""))
        except Exception as error:
            tracebacks.show(error)  # as its own server would
            if status >= 500:  # otherwise a background task failed, after the response
                parts = [f"{type(error).__name__}: {error}".encode(errors="replace")]
        named = [(name.decode().lower(), value.decode("latin-1")) for name, value in headers]
        cookies = (value.partition(";")[0] for name, value in named if name == "set-cookie")
        return Response(
            status, b"".join(parts), dict(named), dict(e.partition("=")[::2] for e in cookies)
        )

    async def probe(self, request: Request) -> int:
        """Return the status that the caller gets at a request's path, to see if it is refused.

        A WebSocket's path is tried as plain HTTP, which is all that most middleware checks.
        """
        return (await self.fetch(replace(request, body=b"{}", headers={}))).status

    async def _accepts_caller(self) -> bool:
        request = self.caller.request
        status = await self.probe(request)
        if not openenv_parts(self.app):  # every request of the session will go through the app
            return status not in (401, 403)
        if request.method == "POST" or status not in (200, 404, 405):
            return status == 200
        reached: asyncio.Queue[object] = asyncio.Queue()
        # The host answers the sockets itself, so their handlers only note that they were reached.
        with (
            replacing_socket_handlers(self.app, lambda **given: reached.put(given)),
            suppress(Exception),
        ):
            call = self._request_socket(request.path)
            call.send("websocket.disconnect", code=1000)
            await call.task
        return not reached.empty()

    def _request_socket(self, path: str) -> AppCall:
        """Ask for a WebSocket. The app's first message accepts or refuses it."""
        scope = self.scope("websocket", path, self.caller.request.query, {})
        call = AppCall(self.app, scope)
        call.send("websocket.connect")
        return call

    async def connect(self, path: str) -> AppCall:
        """Open a WebSocket to the app. Raises `AuthFailed` if the app does not accept it."""
        call = self._request_socket(path)
        if (await call.receive() or {}).get("type") != "websocket.accept":
            raise AuthFailed(_REFUSED)
        return call

    def scope(self, kind: str, path: str, query: str, given: Mapping[str, str]) -> dict[str, Any]:
        """Return the ASGI scope of a request from the current caller."""
        headers = self.caller.headers | {"content-type": "application/json"}
        headers |= {name.lower(): value for name, value in given.items()}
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
            "client": self.caller.address,
            "server": ("localhost", 80),
            "subprotocols": [],
            "state": dict(self._state),
        }

    @asynccontextmanager
    async def _lifespan(self) -> AsyncIterator[None]:
        scope = {"type": "lifespan", "asgi": {"version": "3.0"}, "state": self._state}
        call, answer = AppCall(self.app, scope), None
        call.task.set_name(IDLE_TASK)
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
