"""Links over HTTP, where no socket stands for the env, so each kind needs its own guard."""

import asyncio
import uuid
from abc import abstractmethod
from typing import Any
from urllib.parse import urlencode

from .connector import Connector
from .dialects import CodeSensei, server_error
from .endpoint import Endpoint
from .errors import ConnectFailed, LinkLost, ProtocolError, RolloutError, ServerFull, UsageError
from .link import Link, LinkSettings
from .messages import Kind, decode, encode


class HttpLink(Link):
    def __init__(self, connector: "HttpConnector") -> None:
        super().__init__(connector.endpoint, connector.settings, connector.links)
        self._http = connector.http
        self._tasks = connector._tasks
        self._task: asyncio.Task[None] | None = None

    @abstractmethod
    async def _converse(self, kind: Kind, body: bytes) -> bytes: ...

    def _write(self, kind: Kind, body: bytes) -> None:
        self._task = self._tasks.spawn(self._run(kind, body))

    def _disconnect(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _run(self, kind: Kind, body: bytes) -> None:
        try:
            raw = await self._converse(kind, body)
        except UsageError as error:
            self._answer(self._signed(error))
        except ConnectFailed as error:
            # A gateway's 5xx can come after the env ran the request; 429 and no answer cannot.
            lost = LinkLost(error.message, status=error.status)
            self._fail(lost, sent=error.status not in (None, 429))
        except RolloutError as error:
            self._receive_error(error)
        else:
            self._receive(raw)

    async def _call(self, kind: Kind, body: bytes, query: str = "") -> bytes:
        response = await self._http.fetch(
            f"/{kind}", None if kind == "state" else body, query=query
        )
        if response.status == 200:
            return response.body
        if response.status in (400, 422, 500):
            code = "EXECUTION_ERROR" if response.status == 500 else "VALIDATION_ERROR"
            error = server_error({"code": code, "message": response.body.decode(errors="replace")})
            error.status = response.status
            raise error
        raise self._http.rejection(response)


class StatelessLink(HttpLink):
    """OpenEnv 0.2 and later build a new env for each request, which suits one-step envs only."""

    _stepped = False

    async def _converse(self, kind: Kind, body: bytes) -> bytes:
        if kind == "state" or (kind == "step" and self._stepped):
            raise UsageError(
                "this server builds a new env for each HTTP request, so it keeps no state and "
                "cannot carry an episode past one step; use the WebSocket transport"
            )
        self._stepped = kind == "step"
        return await self._call(kind, self._settings.dialect.frame(kind, body))


class SharedLink(HttpLink):
    """OpenEnv 0.1 has one env for all callers. Its episode id shows a restart or a rival."""

    _episode_id: Any = None

    async def _converse(self, kind: Kind, body: bytes) -> bytes:
        raw = await self._call(kind, self._settings.dialect.frame(kind, body))
        try:
            state = raw if kind == "state" else await self._call("state", b"")
        except RolloutError as error:
            raise LinkLost(f"cannot confirm whose episode this is: {error.message}") from None
        episode_id = decode(state).get("episode_id")
        if kind == "reset":
            self._episode_id = episode_id
        elif self._episode_id not in (None, episode_id):
            raise LinkLost("the server's one env was restarted, or reset by another client")
        return raw


class CodeSenseiLink(HttpLink):
    """Each request names its session. We propose an id and adopt the one that comes back."""

    _session_id = ""

    async def _converse(self, kind: Kind, body: bytes) -> bytes:
        if kind == "reset":
            proposed = self._session_id or str(uuid.uuid4())
            raw = await self._call(kind, encode({"session_id": proposed}))
            self._session_id = str(decode(raw).get("session_id") or proposed)
            return raw
        ours = {"session_id": self._session_id}
        query = urlencode(ours) if kind == "state" else ""
        try:
            raw = await self._call(kind, encode(decode(body) | ours), query)
        except ProtocolError as error:
            if error.status == 404:
                raise LinkLost("the server no longer knows the session") from None
            raise
        if self._session_id and decode(raw).get("session_id") not in (None, "", self._session_id):
            raise LinkLost("the server answered from another session")
        return raw


class HttpConnector(Connector):
    def __init__(self, endpoint: Endpoint, settings: LinkSettings) -> None:
        super().__init__(endpoint, settings)
        self._flavour: type[HttpLink] | None = None

    async def open(self) -> Link:
        await self.http.fetch_json("/health", timeout=self.settings.connect_timeout)
        flavour = self._flavour = self._flavour or await self._detect()
        if flavour is SharedLink and self.links:
            raise ServerFull(
                "an OpenEnv 0.1 server holds one session at a time",
                capacity=1,
                endpoint=self.endpoint.url,
            )
        return flavour(self)

    async def prove(self, link: Link) -> None:
        """HTTP servers keep no slots."""

    async def _detect(self) -> type[HttpLink]:
        if isinstance(self.settings.dialect, CodeSensei):
            return CodeSenseiLink
        try:
            await self.http.fetch_json("/schema", timeout=self.settings.connect_timeout)
        except ProtocolError as error:
            if error.status != 404:
                raise
            return SharedLink  # /schema came in the release that made HTTP stateless
        return StatelessLink
