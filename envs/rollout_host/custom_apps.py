"""An app written by hand, played in this process as a client would play it over the network."""

from abc import abstractmethod
from contextlib import suppress
from typing import Any, TypeAlias

from rollout_envs.frames import Frame, result_frame
from rollout_transports import hosting
from rollout_transports.connector import Connector
from rollout_transports.dialects import Dialect, HttpBodies, StatedFrames, wire_so_far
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
"""The reply, the cautions about the episode so far, and the wire as far as it is known."""

_NEVER = 1e8  # seconds; the master is what ends a step that hangs
_ENDPOINT = Endpoint("http://localhost")


class _ByHand(Instance):
    _app: RunningApp
    _told: dict[str, str] | None = None

    def reset(self, arguments: dict[str, Any]) -> Frame:
        return self._frame("reset", arguments)

    def step(self, action: dict[str, Any]) -> Frame:
        return self._frame("step", action)

    def state(self) -> Frame:
        return self._frame("state", {})

    def _frame(self, kind: Kind, fields: dict[str, Any]) -> Frame:
        reply, cautions, wire = self._ask(kind, encode(fields))
        if not isinstance(reply, StepResult):
            return {"type": "state", "data": reply}
        frame, is_news = result_frame(reply, cautions), kind == "reset" or wire != self._told
        self._told = wire
        return {hosting.WIRE: wire, **frame} if is_news else frame

    @abstractmethod
    def _ask(self, kind: Kind, body: bytes) -> _Answer: ...


class OverHttp(_ByHand):
    def __init__(self, app: RunningApp, wire: Wire, api: Api) -> None:
        self._loop, self._app = app.loop, app
        dialect = HttpBodies(wire)
        settings = LinkSettings(
            transport="http", dialect=dialect, connect_timeout=_NEVER, reply_timeout=_NEVER
        )

        async def open_link() -> None:
            connector = self._connector = _Connector(self._app, settings, api)
            (await connector.http_server()).state_tells = False  # nobody else can reset this env
            self._link = await connector.open()

        app.loop.run(open_link())

    def get(self, path: str) -> Response:
        return self._app.answer(self._link.lookup(path))

    def close(self) -> None:
        self._loop.run(self._link.aclose())
        self._loop.run(self._connector.aclose())

    def _ask(self, kind: Kind, body: bytes) -> _Answer:
        reply, cautions = self._loop.run(self._link.request(kind, body)), self._link.cautions
        cautions.pop(f"{IGNORED_ARGUMENT} seed", None)  # the host has seeded the process
        return reply, cautions, self._link.wire


class OverSocket(_ByHand):
    is_per_client = True

    def __init__(self, app: RunningApp, wire: Wire) -> None:
        self._loop, self._app = app.loop, app
        self._dialect = StatedFrames(wire) if stated(wire) else Dialect()
        self._connect()

    def admit(self, caller: Caller, *, check: bool = True) -> None:
        """The app's handler has seen who opened its socket, so another client gets a new one."""
        if caller.identity == self._opener:
            return super().admit(caller, check=check)
        self.close()
        super().admit(caller, check=check)
        self._connect()

    def close(self) -> None:
        self._socket.send("websocket.disconnect", code=1000)
        with suppress(Exception):  # many handlers leave the disconnection uncaught
            self._loop.run(self._socket.receive())

    def _connect(self) -> None:
        self._socket = self._loop.run(self._app.connect("/ws"))
        self._opener = self._app.caller.identity

    def _ask(self, kind: Kind, body: bytes) -> _Answer:
        self._socket.send("websocket.receive", text=self._dialect.frame(kind, body).decode())
        message = self._loop.run(self._socket.receive()) or {}
        if not (text := message.get("text")):
            raise LinkLost("the app closed its socket")
        return self._dialect.parse(kind, text.encode()), {}, wire_so_far(self._dialect)


class _Client(HttpClient):
    def __init__(self, app: RunningApp, settings: LinkSettings) -> None:
        super().__init__(_ENDPOINT, settings)
        self._app = app

    async def _send(self, request: Request, url: str) -> Response:
        return await self._app.fetch(request)


class _Connector(Connector):
    def __init__(self, app: RunningApp, settings: LinkSettings, api: Api) -> None:
        super().__init__(_ENDPOINT, settings)
        self._http, self._api = _Client(app, settings), api

    async def api(self) -> Api:
        """An app whose framework tells only its routes may serve a full description itself."""
        served = Api() if self._api.is_whole else await super().api()
        return served if served.paths else self._api
