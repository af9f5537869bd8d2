"""One env as a session sees it, whatever form it came in. Each method returns a whole frame."""

from abc import ABC, abstractmethod
from typing import Any

from rollout_transports.messages import Response
from rollout_transports.wire.routes import Request

from ..frames import NO_METHOD, Frame, rpc_error
from .asgi import RunningApp


class Instance(ABC):
    _app: RunningApp | None = None

    @abstractmethod
    def reset(self, arguments: dict[str, Any]) -> Frame: ...

    @abstractmethod
    def step(self, action: dict[str, Any]) -> Frame: ...

    @abstractmethod
    def state(self) -> Frame: ...

    def get(self, path: str) -> Response:
        """A GET at this env's own app, such as for its grade."""
        route, _, query = path.partition("?")
        request = Request("GET", route, query=query)
        return self._app.answer(request) if self._app else Response(404, b"", {}, {})

    def call(self, request: dict[str, Any]) -> dict[str, Any]:
        """The JSON-RPC answer to an MCP request."""
        return rpc_error(request, NO_METHOD, "this env has no MCP tools")

    @abstractmethod
    def close(self) -> None: ...
