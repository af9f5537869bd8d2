"""Sessions that the server keeps across a dropped socket, and that only we can end."""

import asyncio
import contextlib
from typing import Any
from urllib.parse import urlencode

import anyio
import tenacity

from .connector import Connector
from .dialects import server_error
from .endpoint import Endpoint
from .errors import ConnectFailed, EnvError, LinkLost, ProtocolError, RolloutError, ServerFull
from .link import Link, LinkSettings
from .messages import encode
from .tasks import Tasks


def _rpc(method: str, **params: str) -> bytes:
    return encode(
        {"jsonrpc": "2.0", "id": 1, "method": f"openenv/session/{method}", "params": params}
    )


def _session_id(reply: dict[str, Any]) -> str | None:
    result = reply.get("result")
    found = result.get("session_id") if isinstance(result, dict) else None
    return found if isinstance(found, str) else None


class AttachConnector(Connector):
    def __init__(self, endpoint: Endpoint, settings: LinkSettings) -> None:
        super().__init__(endpoint, settings)
        self._ids: dict[Link, str] = {}
        self._unclosed: set[str] = set()
        self._creations = Tasks()

    async def open(self) -> Link:
        # Cancelling a creation would leave a session on the server whose id nobody knows.
        creation = self._creations.spawn(self._create())
        await asyncio.wait([creation])
        session_id = creation.result()
        if isinstance(session_id, RolloutError):
            raise session_id
        try:
            return await self._attach(session_id)
        except RolloutError:
            await self._end(session_id)
            raise

    async def prove(self, link: Link) -> None:
        """Creating the session took the slot."""

    async def reattach(self, link: Link) -> Link | None:
        # The server refuses until it has noticed the drop, with the code for an unknown id.
        with contextlib.suppress(RolloutError):
            fresh: Link = await self._patiently(EnvError)(self._attach, self._ids[link])
            del self._ids[link]
            return fresh
        return None

    async def close(self, link: Link) -> None:
        await link.aclose()
        if session_id := self._ids.pop(link, None):
            await self._end(session_id)

    async def aclose(self) -> None:
        try:
            for link in list(self.links):
                link.abort()
            with anyio.move_on_after(self.settings.connect_timeout):
                await self._creations.join()
            await self._creations.aclose()
            await asyncio.gather(*map(self._end, self._unclosed))
        finally:
            await super().aclose()

    async def _create(self) -> str | RolloutError:
        try:
            reply = await self.http.fetch_json("/mcp", _rpc("create"))
        except RolloutError as error:
            return self._unsupported() if error.status in (404, 405) else error
        if session_id := _session_id(reply):
            self._unclosed.add(session_id)
            return session_id
        match reply:
            case {"error": {"data": {"max_sessions": _} as details}}:
                refusal = server_error({**details, "code": "CAPACITY_REACHED"})
            case {"error": {"data": {"factory_name": _}} as details}:
                refusal = server_error({**details, "code": "FACTORY_ERROR"})
            case _:
                return self._unsupported()
        refusal.endpoint = self.endpoint.url
        return refusal

    async def _attach(self, session_id: str) -> Link:
        link = await self._open_socket(urlencode({"session_id": session_id}))
        try:
            # On a socket this call creates nothing: it names the session that is really there.
            if _session_id(await link.request("mcp", _rpc("create"))) != session_id:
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

    async def _end(self, session_id: str) -> None:
        timeout = self.settings.connect_timeout
        with contextlib.suppress(RolloutError):  # it stays in the set for a last try at the end
            request = _rpc("close", session_id=session_id)
            await self._patiently()(self.http.fetch_json, "/mcp", request, timeout=timeout)
            self._unclosed.discard(session_id)

    def _patiently(self, *also: type[RolloutError]) -> tenacity.AsyncRetrying:
        return tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type((LinkLost, ConnectFailed, *also)),
            wait=tenacity.wait_exponential(multiplier=0.02, max=1),
            stop=tenacity.stop_before_delay(self.settings.connect_timeout),
            reraise=True,
        )

    def _unsupported(self) -> ProtocolError:
        return ProtocolError(
            "the server does not honour session ids, so attach cannot work; "
            "upgrade it to openenv 0.5 or later, or use resume='replay'",
            endpoint=self.endpoint.url,
        )
