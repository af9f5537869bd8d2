"""Links over HTTP, where no socket stands for the env, so each kind needs its own guard."""

import asyncio
import json
import uuid
from abc import abstractmethod
from time import monotonic
from typing import Any
from urllib.parse import urlencode

import anyio

from .connector import Connector
from .dialects import CodeSensei, server_error
from .endpoint import Endpoint, redact
from .errors import ConnectFailed, LinkLost, ProtocolError, RolloutError, ServerFull, UsageError
from .events import log
from .failures import seconds_in
from .link import Link, LinkSettings
from .messages import Kind, decode, encode

_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 5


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
            lost = LinkLost(error.message, status=error.status, retry_after=error.retry_after)
            self._fail(lost, sent=error.status not in (None, 429))
        except RolloutError as error:
            self._receive_error(error)
        else:
            self._receive(raw)

    async def _call(self, kind: Kind, body: bytes, query: str = "") -> bytes:
        # A 429 was not run, so it can be sent again, while half of the time to reply remains.
        pause, last_try = _FIRST_PAUSE, self._deadline - self._settings.reply_timeout / 2
        content = None if kind == "state" else body
        while (response := await self._http.fetch(f"/{kind}", content, query=query)).status == 429:
            wait = max(pause, seconds_in(response.retry_after) or 0)
            if monotonic() + wait > last_try:
                break
            await anyio.sleep(wait)
            pause = min(2 * pause, _LONGEST_PAUSE)
        if response.status == 200:
            return response.body
        if response.status in (400, 422, 500):
            code = "EXECUTION_ERROR" if response.status == 500 else "VALIDATION_ERROR"
            said = redact(self._endpoint, response.body.decode(errors="replace"))
            error = server_error({"code": code, "message": said})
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
        raw = await self._call(kind, self._settings.dialect.frame(kind, body))
        self._stepped = kind == "step"
        return raw


class SharedLink(HttpLink):
    """OpenEnv 0.1 has one env for all callers. Its state shows a restart or a rival."""

    _seen: dict[str, Any] | None = None

    async def _converse(self, kind: Kind, body: bytes) -> bytes:
        raw = await self._call(kind, self._settings.dialect.frame(kind, body))
        try:
            state = raw if kind == "state" else await self._call("state", b"")
        except RolloutError as error:
            raise LinkLost(f"cannot confirm whose episode this is: {error.message}") from None
        before, now = self._seen, decode(state)
        if before is not None and kind != "reset":
            moved_on = now.get("episode_id") != before.get("episode_id")
            if moved_on or _count(now, "step_count") < _count(before, "step_count"):
                raise LinkLost("the server's one env was restarted, or reset by another client")
        if before is not None or kind == "reset":
            self._seen = now
        return raw


class CodeSenseiLink(HttpLink):
    """Each request names its session. We propose an id and adopt the one that comes back."""

    _session_id = ""
    _attempt = 0
    _problem: Any = None

    async def _converse(self, kind: Kind, body: bytes) -> bytes:
        if kind == "reset":
            proposed = self._session_id or str(uuid.uuid4())
            raw = await self._call(kind, encode({"session_id": proposed}))
            first = decode(raw)
            self._session_id = str(first.get("session_id") or proposed)
            self._attempt, self._problem = 0, first.get("buggy_code")
            return raw
        ours = {"session_id": self._session_id}
        query = urlencode(ours) if kind == "state" else ""
        try:
            raw = await self._call(kind, encode(json.loads(body) | ours), query)
        except ProtocolError as error:
            if error.status == 404:
                raise LinkLost("the server no longer knows the session") from None
            raise
        reply = decode(raw)
        if self._session_id and reply.get("session_id") not in (None, "", self._session_id):
            raise LinkLost("the server answered from another session")
        if kind == "step" and "done" in reply:
            # A restarted server may make up a new session under the id that it is given.
            attempt, problem = _count(reply, "attempt"), reply.get("buggy_code")
            if 0 < attempt <= self._attempt or (problem and self._problem not in (None, problem)):
                raise LinkLost("the server has started the session afresh")
            self._attempt = attempt
        return raw


def _count(reply: dict[str, Any], name: str) -> int:
    value = reply.get(name)
    return value if type(value) is int else 0


class HttpConnector(Connector):
    def __init__(self, endpoint: Endpoint, settings: LinkSettings) -> None:
        super().__init__(endpoint, settings)
        self._flavour: type[HttpLink] | None = None

    async def open(self) -> Link:
        await self.http.fetch_json("/health", timeout=self.settings.connect_timeout)
        flavour = self._flavour or await self._detect()
        if flavour is StatelessLink and self._flavour is None:
            log(endpoint=self.endpoint.url).warning(
                "stateless_http", caution="the step runs in a new env, which never saw the reset"
            )
        self._flavour = flavour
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
