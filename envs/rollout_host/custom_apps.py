"""Plays an app that has its own routes, in this process, as a client would over the network."""

from abc import abstractmethod
from contextlib import suppress
from typing import Any, TypeAlias

from rollout_envs.frames import Frame, result_frame
from rollout_transports import hosting
from rollout_transports.connector import Connector
from rollout_transports.dialects import Dialect, HttpBodies, StatedFrames
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import LinkLost
from rollout_transports.http_client import HttpClient
from rollout_transports.link import LinkSettings
from rollout_transports.messages import Kind, Reply, Response, StepResult, encode
from rollout_transports.wire.openapi import Api
from rollout_transports.wire.routes import IGNORED_ARGUMENT, Request
from rollout_transports.wire.shape import Wire, stated

from .asgi import Caller, RunningApp
from .instance import Instance

_Answer: TypeAlias = tuple[Reply, dict[str, str], dict[str, str]]
"""The reply, the cautions about the episode so far, and what is known of the app's `Wire`."""

_NO_TIMEOUT = 1e8  # seconds; the master is what ends a step that hangs
_ENDPOINT = Endpoint("http://localhost")


class _CustomAppEnv(Instance):
    """An app whose replies are read as the client would read them, and sent on as frames."""

    _app: RunningApp
    _reported_wire: dict[str, str] | None = None

    def reset(self, arguments: dict[str, Any]) -> Frame:
        return self._frame("reset", arguments)

    def step(self, action: dict[str, Any]) -> Frame:
        return self._frame("step", action)

    def state(self) -> Frame:
        return self._frame("state", {})

    def _frame(self, kind: Kind, fields: dict[str, Any]) -> Frame:
        reply, cautions, wire = self._request(kind, encode(fields))
        if not isinstance(reply, StepResult):
            return {"type": "state", "data": reply}
        frame = result_frame(reply) | {hosting.CAUTIONS: cautions}
        if kind == "reset" or wire != self._reported_wire:
            self._reported_wire, frame = wire, {hosting.WIRE: wire, **frame}
        return frame

    @abstractmethod
    def _request(self, kind: Kind, body: bytes) -> _Answer: ...


class HttpAppEnv(_CustomAppEnv):
    """An app that is played through its HTTP routes, by the client's own HTTP link."""

    def __init__(self, app: RunningApp, wire: Wire, api: Api) -> None:
        self._loop, self._app = app.loop, app
        dialect = HttpBodies(wire)
        settings = LinkSettings(
            transport="http",
            dialect=dialect,
            connect_timeout=_NO_TIMEOUT,
            reply_timeout=_NO_TIMEOUT,
        )

        async def open_link() -> None:
            connector = self._connector = _InProcessConnector(self._app, settings, api)
            server = await connector.http_server()
            server.state_shows_restarts = False  # nobody else can reset this env
            self._link = await connector.open()

        app.loop.run(open_link())

    def get(self, path: str) -> Response:
        return self._app.answer(self._link.lookup(path))

    def close(self) -> None:
        self._loop.run(self._link.aclose())
        self._loop.run(self._connector.aclose())

    def _request(self, kind: Kind, body: bytes) -> _Answer:
        reply, cautions = self._loop.run(self._link.request(kind, body)), self._link.cautions
        cautions.pop(f"{IGNORED_ARGUMENT} seed", None)  # the host has seeded the process
        return reply, cautions, self._link.wire


class SocketAppEnv(_CustomAppEnv):
    """An app that is played through a `/ws` route of its own."""

    is_per_client = True

    def __init__(self, app: RunningApp, wire: Wire) -> None:
        self._loop, self._app = app.loop, app
        self._dialect = StatedFrames(wire) if stated(wire) else Dialect()
        self._connect()

    def set_caller(self, caller: Caller, *, check: bool = True) -> None:
        """Open a new socket for a different client, since the handler has seen who opened it."""
        if caller.identity == self._opened_by:
            return super().set_caller(caller, check=check)
        self.close()
        super().set_caller(caller, check=check)
        self._connect()

    def close(self) -> None:
        self._socket.send("websocket.disconnect", code=1000)
        with suppress(Exception):  # many handlers leave the disconnection uncaught
            self._loop.run(self._socket.receive())

    def _connect(self) -> None:
        self._socket = self._loop.run(self._app.connect("/ws"))
        self._opened_by = self._app.caller.identity

    def _request(self, kind: Kind, body: bytes) -> _Answer:
        self._socket.send("websocket.receive", text=self._dialect.frame(kind, body).decode())
        message = self._loop.run(self._socket.receive()) or {}
        if not (text := message.get("text")):
            raise LinkLost("the app closed its socket")
        return self._dialect.parse(kind, text.encode()), {}, self._dialect.known_wire


class _InProcessClient(HttpClient):
    def __init__(self, app: RunningApp, settings: LinkSettings) -> None:
        super().__init__(_ENDPOINT, settings)
        self._app = app

    async def _send(self, request: Request, url: str) -> Response:
        return await self._app.fetch(request)


class _InProcessConnector(Connector):
    def __init__(self, app: RunningApp, settings: LinkSettings, api: Api) -> None:
        super().__init__(_ENDPOINT, settings)
        self._http, self._api = _InProcessClient(app, settings), api

    async def api(self) -> Api:
        """Return the OpenAPI document that the app serves, if its framework gave only routes."""
        served = Api() if self._api.is_whole else await super().api()
        return served if served.paths else self._api
