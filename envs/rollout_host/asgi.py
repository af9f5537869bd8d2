"""Calls an ASGI app in this process, with no server between.

The app sees the client's own headers and address, so its checks hold although the host answers.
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
from .event_loop import PARKED, LazyLoop
from .shim import inside, replacing_sockets

_OF_THE_CONNECTION = ("accept", "connection", "content-", "rollout-", "sec-websocket-", "upgrade")
_REFUSED = "the env's app refused this client; send the token that it requires"


@dataclass(frozen=True)
class Caller:
    """A client, by the first request on its socket."""

    request: Request
    address: tuple[str, int]

    @property
    def headers(self) -> dict[str, str]:
        """Those that are about the client, and not about one connection of it."""
        given = (self.request.headers or {}).items()
        return {name: each for name, each in given if not name.startswith(_OF_THE_CONNECTION)}

    @property
    def identity(self) -> object:
        """What an app can tell one client from another by."""
        return self.headers, self.request.query, self.address[0]


_LOCAL = Caller(Request("GET", "/ws", headers={"host": "localhost"}), ("127.0.0.1", 0))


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
    """An app between its start-up and shut-down handlers, which may build its env."""

    def __init__(self, app: Any, loop: LazyLoop, caller: Caller | None) -> None:
        self.loop, self.app = loop, app
        self.speak_for(caller)
        self._state: dict[str, Any] = {}
        loop.hold(self._lifespan())

    def speak_for(self, caller: Caller | None) -> None:
        """Send this client's headers and address from now on."""
        self.caller = caller or _LOCAL

    def admit(self, caller: Caller) -> None:
        """Speak for this client from now on. Raises `AuthFailed` if the app turns it away."""
        self.speak_for(caller)
        if not self.loop.run_briefly(self._admits_caller()):
            raise AuthFailed(_REFUSED)

    def answer(self, request: Request) -> Response:
        return self.loop.run(self.fetch(request))

    async def fetch(self, request: Request) -> Response:
        """Background tasks are done when it returns."""
        scope = self.scope("http", request.path, request.query, request.headers or {})
        call = Conversation(self.app, scope | {"method": request.method})
        call.send("http.request", body=request.body or b"")
        status, headers, parts = 500, list[tuple[bytes, bytes]](), []
        try:
            while message := await call.receive():
                status, headers = message.get("status", status), message.get("headers", headers)
                parts.append(message.get("body", b""))
        except Exception as error:
            tracebacks.show(error)  # as its own server would
            if status >= 500:  # otherwise it came after the reply
                parts = [f"{type(error).__name__}: {error}".encode(errors="replace")]
        named = [(name.decode().lower(), value.decode("latin-1")) for name, value in headers]
        cookies = (value.partition(";")[0] for name, value in named if name == "set-cookie")
        return Response(
            status, b"".join(parts), dict(named), dict(e.partition("=")[::2] for e in cookies)
        )

    async def status_for(self, request: Request) -> int:
        """A WebSocket is tried as plain HTTP too, which is all that most middleware looks at."""
        return (await self.fetch(replace(request, body=b"{}", headers={}))).status

    async def _admits_caller(self) -> bool:
        request = self.caller.request
        status = await self.status_for(request)
        if not inside(self.app):  # every request of the session will go through the app
            return status not in (401, 403)
        if request.method == "POST" or status not in (200, 404, 405):
            return status == 200
        reached: asyncio.Queue[object] = asyncio.Queue()
        # The host answers the sockets itself, so their handlers only note that they were reached.
        with replacing_sockets(self.app, lambda **given: reached.put(given)), suppress(Exception):
            call = self.dial(request.path)
            call.send("websocket.disconnect", code=1000)
            await call.task
        return not reached.empty()

    def dial(self, path: str) -> Conversation:
        """Ask for a WebSocket. The app's first message accepts or refuses it."""
        scope = self.scope("websocket", path, self.caller.request.query, {})
        call = Conversation(self.app, scope)
        call.send("websocket.connect")
        return call

    async def connect(self, path: str) -> Conversation:
        """Raises `AuthFailed` if the app does not accept the socket."""
        call = self.dial(path)
        if (await call.receive() or {}).get("type") != "websocket.accept":
            raise AuthFailed(_REFUSED)
        return call

    def scope(self, kind: str, path: str, query: str, given: Mapping[str, str]) -> dict[str, Any]:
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
        call, answer = Conversation(self.app, scope), None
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
