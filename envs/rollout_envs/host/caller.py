"""The client as an app sees it, so that the app's own checks hold although the host answers."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from rollout_transports.errors import AuthFailed
from rollout_transports.wire.routes import Request

from .asgi import RunningApp
from .event_loop import LazyLoop
from .shim import inside, replace_sockets

_OF_THE_CONNECTION = ("accept", "connection", "content-", "rollout-", "sec-websocket-", "upgrade")


@dataclass(frozen=True)
class Caller:
    """`request` is the first on its socket. A pool that started this host is not checked."""

    request: Request | None = None
    address: tuple[str, int] | None = None

    def start(self, app: Any, loop: LazyLoop, show: Callable[[Exception], None]) -> RunningApp:
        """Start the app for a session. Raises `AuthFailed` if it turns this client away."""
        running = RunningApp(self.calling(app), loop, show)
        if self.request and not loop.run_briefly(_admits(app, running, self.request)):
            raise AuthFailed("the env's app refused this client; send the token that it requires")
        return running

    def calling(self, app: Any) -> Any:
        """The app, with this client's headers and address on every request."""
        if (request := self.request) is None:
            return app
        headers = {
            name.encode(): value.encode()
            for name, value in (request.headers or {}).items()
            if not name.startswith(_OF_THE_CONNECTION)
        }

        async def call(scope: dict[str, Any], receive: Any, send: Any) -> None:
            if scope["type"] != "lifespan":
                own = [each for each in scope["headers"] if each != (b"host", b"localhost")]
                scope |= {"headers": list((headers | dict(own)).items()), "client": self.address}
            if scope["type"] == "websocket":
                scope["query_string"] = request.query.encode()
            await app(scope, receive, send)

        return call


async def _admits(app: Any, running: RunningApp, request: Request) -> bool:
    # A WebSocket is tried as plain HTTP too, which is all that most middleware looks at.
    status = (await running.fetch(replace(request, body=b"{}", headers={}))).status
    if not inside(app):  # every request of the session will go through the app
        return status not in (401, 403)
    if request.method == "POST" or status not in (200, 404, 405):
        return status == 200
    reached: asyncio.Queue[object] = asyncio.Queue()
    replace_sockets(app, lambda **arguments: reached.put(arguments))  # the host answers them itself
    with suppress(Exception):
        call = await running.connect(request.path)
        call.send("websocket.disconnect", code=1000)
        await call.task
    return not reached.empty()
