"""Links over HTTP, where no socket stands for the env, so each kind needs its own guard."""

import asyncio
from abc import abstractmethod
from typing import Any

from .backoff import Backoff
from .connector import Connector
from .dialects import server_error
from .endpoint import Endpoint, redact
from .errors import ConnectFailed, LinkLost, ProtocolError, RolloutError, ServerFull, UsageError
from .events import log
from .link import Link, LinkSettings
from .messages import Kind, decode

_WHEN_LIMITED = Backoff(0.25, 5)


class HttpLink(Link):
    def __init__(self, connector: "HttpConnector") -> None:
        super().__init__(connector.endpoint, connector.settings, connector.links)
        self._http = connector.http
        self._tasks = connector.tasks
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
        last_try = self._deadline - self._settings.reply_timeout / 2
        return await _WHEN_LIMITED.retry(
            lambda: self._call_once(kind, body, query),
            when=lambda error: isinstance(error, ConnectFailed) and error.status == 429,
            until=lambda: last_try,
        )

    async def _call_once(self, kind: Kind, body: bytes, query: str) -> bytes:
        response = await self._http.fetch(
            f"/{kind}", None if kind == "state" else body, query=query
        )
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
            if moved_on or count_in(now, "step_count") < count_in(before, "step_count"):
                raise LinkLost("the server's one env was restarted, or reset by another client")
        if before is not None or kind == "reset":
            self._seen = now
        return raw


def count_in(reply: dict[str, Any], name: str) -> int:
    value = reply.get(name)
    return value if type(value) is int else 0


class HttpConnector(Connector):
    def __init__(self, endpoint: Endpoint, settings: LinkSettings) -> None:
        super().__init__(endpoint, settings)
        self._flavour: type[HttpLink] | None = settings.dialect.http_link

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
        link = flavour(self)
        link.probe = self._probe
        return link

    async def prove(self, link: Link) -> None:
        """HTTP servers keep no slots."""

    async def _detect(self) -> type[HttpLink]:
        try:
            await self.http.fetch_json("/schema", timeout=self.settings.connect_timeout)
        except ProtocolError as error:
            if error.status != 404:
                raise
            return SharedLink  # /schema came in the release that made HTTP stateless
        return StatelessLink
