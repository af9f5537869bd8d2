"""Opens links over HTTP, once it has learnt the server's shape."""

import asyncio

from .connector import Connector
from .endpoint import Endpoint
from .errors import ConnectFailed, ProtocolError, WrongWire
from .http_link import HttpLink
from .http_server import HttpServer
from .link import Link, LinkSettings
from .wire.routes import Routes


class HttpConnector(Connector):
    def __init__(self, endpoint: Endpoint, settings: LinkSettings) -> None:
        super().__init__(endpoint, settings)
        self._server: HttpServer | None = None
        self._learning = asyncio.Lock()

    @property
    def one_at_a_time(self) -> str | None:
        return self._server.one_at_a_time if self._server else None

    async def open(self) -> Link:
        self._require_room()
        await self.http.require_up()
        server = await self.learn()
        await server.quiet()
        self._require_room()
        link = HttpLink(server)
        link.probe = self._probe
        return link

    async def prove(self, link: Link) -> None:
        """HTTP servers keep no slots."""

    async def settle(self) -> None:
        if self._server is not None:
            await self._server.quiet()

    async def learn(self) -> HttpServer:
        async with self._learning:
            self._server = self._server or await self._describe()
        return self._server

    async def _describe(self) -> HttpServer:
        wire, api = self.settings.dialect.wire, await self.api()
        routes = Routes(wire, api)
        if "/mcp" in api.paths and not (api.find("step", "POST") or wire.step_route):
            raise WrongWire(
                "this server has no /reset or /step, as with OPENENV_MODE=production; use "
                "WebSocket, by leaving out --transport http",
                endpoint=self.endpoint.url,
            )
        keeps_state: bool | None = wire.session != "stateless"
        looks_stock = routes.is_stock or (
            not api.paths and not wire.action and await self._is_like()
        )
        if looks_stock and not wire.session:
            keeps_state = None if self.settings.scored else False
        server = HttpServer(self, routes, keeps_state)
        if keeps_state is None:
            server.first_state = await server.read_state()
        elif looks_stock and not keeps_state:
            server.warn_stateless()
        return server

    async def _is_like(self) -> bool:
        """Whether it has a stock server's routes. `/schema` came when HTTP became stateless."""
        for path in ("/schema", "/state"):
            try:
                await self.http.fetch_json(path, timeout=self.settings.connect_timeout)
            except ProtocolError:
                return False
            except ConnectFailed as error:
                if error.status != 500:
                    raise
        return True
