"""Plain HTTP requests to one endpoint, with typed failures and no redirects."""

from dataclasses import dataclass
from typing import Any

import aiohttp
import anyio

from .endpoint import Endpoint, address_of, headers_of, tls_context
from .errors import LinkLost, ProtocolError, RolloutError, StepTimeout
from .failures import rejected, unreachable
from .link import LinkSettings
from .messages import decode, reply_too_big
from .proxy import proxy_for

_REUSE_WITHIN = 4  # uvicorn hangs up after 5 idle seconds, and a request must not race with that


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes
    retry_after: str | None
    location: str | None


class _Reply(aiohttp.ClientResponse):
    """uvicorn hangs up, unannounced, just after a 500. The next step must not go that way."""

    async def start(self, connection: aiohttp.connector.Connection) -> aiohttp.ClientResponse:
        protocol = connection.protocol
        await super().start(connection)
        if self.status == 500 and protocol is not None:
            # A short reply has been read whole by now, and its connection is already idle.
            protocol.force_close() if self.connection else protocol.close()
        return self


class HttpClient:
    def __init__(self, endpoint: Endpoint, settings: LinkSettings) -> None:
        self._endpoint = endpoint
        self._settings = settings
        self._address = address_of(endpoint)
        # Given with each request, since aiohttp shows a session's headers to the proxy as well.
        self._headers = headers_of(endpoint)
        if "content-type" not in map(str.lower, self._headers):
            self._headers["Content-Type"] = "application/json"
        proxy = proxy_for(endpoint)  # trust_env would also send passwords from ~/.netrc
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, ssl=tls_context(endpoint) or True, keepalive_timeout=_REUSE_WITHIN
            ),
            proxy=proxy,
            timeout=aiohttp.ClientTimeout(connect=settings.connect_timeout),
            response_class=_Reply,
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def fetch(self, path: str, body: bytes | None = None, *, query: str = "") -> Response:
        """GET, or POST if there is a body. `ConnectFailed` means that nothing was sent.

        The caller bounds the wait for the reply.
        """
        method, url = "GET" if body is None else "POST", self._address.url(path, query=query)
        try:
            async with self._session.request(
                method, url, data=body, headers=self._headers, allow_redirects=False
            ) as reply:
                get = reply.headers.get
                return Response(
                    reply.status, await self._read(reply), get("Retry-After"), get("Location")
                )
        except aiohttp.ClientConnectorError as error:
            raise unreachable(self._endpoint, error.os_error) from None
        except aiohttp.ClientHttpProxyError as error:
            refusal = OSError(f"proxy rejected connection: HTTP {error.status}")
            raise unreachable(self._endpoint, refusal) from None
        except aiohttp.ConnectionTimeoutError:
            raise unreachable(self._endpoint, TimeoutError("timed out")) from None
        except (aiohttp.ClientError, OSError) as error:
            advice = "; check the port, and http or https" if path == "/health" else ""
            # Only the type is named: these errors quote the request, its headers too.
            raise LinkLost(
                f"the connection broke during {path} ({type(error).__name__}){advice}",
                sent=True,
                endpoint=self._endpoint.url,
            ) from None

    async def fetch_json(
        self, path: str, body: bytes | None = None, *, timeout: float | None = None
    ) -> dict[str, Any]:
        """The JSON object of a 200 response, within `timeout` or else the reply timeout."""
        timeout = timeout or self._settings.reply_timeout
        with anyio.move_on_after(timeout):
            response = await self.fetch(path, body)
            if response.status != 200:
                raise self.rejection(response)
            try:
                return decode(response.body)
            except ProtocolError as error:
                error.endpoint = self._endpoint.url
                raise
        raise StepTimeout(
            f"no reply to {path} within {timeout:g} s; check the server's log",
            endpoint=self._endpoint.url,
        )

    def rejection(self, response: Response) -> RolloutError:
        return rejected(
            self._endpoint,
            response.status,
            retry_after=response.retry_after,
            location=response.location,
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def _read(self, reply: aiohttp.ClientResponse) -> bytes:
        body, limit = bytearray(), self._settings.max_reply_bytes
        async for chunk in reply.content.iter_any():
            body += chunk
            if len(body) > limit:
                raise ProtocolError(
                    reply_too_big(limit),
                    endpoint=self._endpoint.url,
                )
        return bytes(body)
