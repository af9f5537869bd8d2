"""`resume="attach"`: sessions that an openenv server keeps by id when their socket drops."""

import asyncio
import contextlib
import math
from typing import Any
from urllib.parse import urlencode

import anyio

from .backoff import Backoff
from .concurrency import TaskOwner, run_concurrently
from .connector import Connector
from .endpoint import Endpoint, redact_json
from .errors import (
    ConnectFailed,
    EnvError,
    LinkLost,
    ProtocolError,
    RolloutError,
    ServerFull,
    is_transient,
)
from .events import log
from .link import Link, LinkSettings
from .messages import encode
from .wire.replies import server_error

_MAX_CONCURRENT_ENDS = 64  # each takes a connection, on top of the sessions' own
_END_DEADLINE = 300
_FINAL_END_DEADLINE = 2


def _rpc(method: str, **params: str) -> bytes:
    return encode({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})


_CREATE = _rpc("openenv/session/create")


def _session_id(reply: dict[str, Any]) -> str | None:
    result = reply.get("result")
    found = result.get("session_id") if isinstance(result, dict) else None
    return found if isinstance(found, str) else None


def _backoff_within(seconds: float) -> Backoff:
    return Backoff(0.02, seconds / 10, deadline=seconds)


class AttachConnector(Connector):
    """Creates each session through `/mcp`, and attaches a WebSocket to it by its id.

    The server holds such a session's slot until the client ends it, so every id is tracked.
    """

    def __init__(self, endpoint: Endpoint, settings: LinkSettings) -> None:
        super().__init__(endpoint, settings)
        self._ids: dict[Link, str] = {}
        self._open_sessions: set[str] = set()
        self._creations = TaskOwner()
        self._background_ends = TaskOwner()
        self._end_limit = asyncio.Semaphore(_MAX_CONCURRENT_ENDS)

    async def open(self) -> Link:
        # Cancelling a creation would leave a session on the server whose id nobody knows.
        creation = self._creations.spawn(self._create())
        await asyncio.wait([creation])
        session_id = creation.result()
        if isinstance(session_id, RolloutError):
            raise session_id
        try:
            return await self._attach(session_id)
        except RolloutError as error:
            await self._end_soon(session_id)
            if isinstance(error, EnvError):
                raise ProtocolError(
                    "the server does not know the session that it has just made; attach needs "
                    "one server process, or sticky routing, so use resume='replay'",
                    endpoint=self.endpoint.url,
                ) from None
            raise

    async def prove(self, link: Link) -> None:
        """Free the session if its link is already dead. Creating it has proved the slot."""
        if link.error is not None:
            await self.close(link)
            raise link.error

    async def reattach(self, link: Link) -> Link | None:
        session_id = self._ids[link]

        async def attempt() -> Link | None:
            try:
                return await self._attach(session_id)
            except EnvError:
                # It refuses until it has noticed the drop, just as it does an unknown id.
                read_only = _rpc("tools/list", session_id=session_id)
                if not await self.denies_session(read_only, self.settings.connect_timeout):
                    raise
                return None

        with contextlib.suppress(RolloutError):
            fresh = await _backoff_within(self.settings.connect_timeout).retry(
                attempt, when=lambda error: isinstance(error, LinkLost | ConnectFailed | EnvError)
            )
            if fresh is not None:
                del self._ids[link]
            return fresh
        return None

    async def close(self, link: Link) -> None:
        await link.aclose()
        if session_id := self._ids.pop(link, None):
            await self._end_soon(session_id)

    async def aclose(self) -> None:
        try:
            for link in list(self.links):
                link.abort()
            with anyio.move_on_after(self.settings.connect_timeout):
                await self._creations.join()
            await self._creations.aclose()
            await self._background_ends.aclose()
            before = math.inf
            while 0 < len(self._open_sessions) < before:  # for as long as it makes progress
                before = len(self._open_sessions)
                with anyio.move_on_after(self.settings.connect_timeout):
                    await run_concurrently(
                        self._end_session(each, _FINAL_END_DEADLINE) for each in self._open_sessions
                    )
            if self._open_sessions:
                log(endpoint=self.endpoint.url).warning(
                    "sessions_left_open",
                    count=len(self._open_sessions),
                    advice="if the server still runs, restart it to free their slots",
                )
        finally:
            await super().aclose()

    async def _create(self) -> str | RolloutError:
        try:
            reply = await self.http.fetch_json("/mcp", _CREATE)
        except RolloutError as error:
            return self._unsupported() if error.status in (404, 405) else error
        if session_id := _session_id(reply):
            self._open_sessions.add(session_id)
            return session_id
        match reply:
            case {"error": {"data": {"max_sessions": _} as details}}:
                refusal = server_error({**details, "code": "CAPACITY_REACHED"})
            case {"error": {"data": {"factory_name": _}} as details}:
                details = redact_json(self.endpoint, details)
                refusal = server_error({**details, "code": "FACTORY_ERROR"})
            case _:
                return self._unsupported()
        refusal.endpoint = self.endpoint.url
        return refusal

    async def _attach(self, session_id: str) -> Link:
        link = await self._open_socket(urlencode({"session_id": session_id}))
        try:
            # On a socket this call creates nothing: it names the session that is really there.
            if _session_id(await link.request("mcp", _CREATE)) != session_id:
                raise self._unsupported()
        except RolloutError as error:
            ignored = isinstance(error, ServerFull) or (
                isinstance(error, EnvError) and not link.error
            )
            await link.aclose()
            if ignored:  # it tried to build a second env, or it knows no such frame
                raise self._unsupported() from None
            raise
        self._ids[link] = session_id
        return link

    async def _end_soon(self, session_id: str) -> None:
        """End a session with one try now, and retry in the background so that nobody waits."""
        with anyio.move_on_after(self.settings.connect_timeout):
            await self._end_session(session_id, 0)
        if session_id in self._open_sessions:
            self._background_ends.spawn(self._end_session(session_id, _END_DEADLINE))

    async def _end_session(self, session_id: str, deadline: float) -> None:
        request = _rpc("openenv/session/close", session_id=session_id)

        async def attempt() -> None:
            async with self._end_limit:
                await self.http.fetch_json("/mcp", request, timeout=self.settings.connect_timeout)

        with contextlib.suppress(RolloutError):  # it stays in the set for a last try at the end
            await _backoff_within(deadline).retry(attempt, when=is_transient)
            self._open_sessions.discard(session_id)

    def _unsupported(self) -> ProtocolError:
        return ProtocolError(
            "the server does not honour session ids, so attach cannot work; "
            "upgrade it to openenv 0.5 or later, or use resume='replay'",
            endpoint=self.endpoint.url,
        )
