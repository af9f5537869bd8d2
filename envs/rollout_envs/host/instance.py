"""One env as a session sees it, whatever form it came in. Each method returns a whole frame."""

from abc import ABC, abstractmethod
from typing import Any

from ..frames import NO_METHOD, Frame, rpc_error


class Instance(ABC):
    @abstractmethod
    def reset(self, arguments: dict[str, Any]) -> Frame: ...

    @abstractmethod
    def step(self, action: dict[str, Any]) -> Frame: ...

    @abstractmethod
    def state(self) -> Frame: ...

    @abstractmethod
    def get(self, path: str) -> tuple[int, bytes]:
        """The status and body of a GET at this env's own app, such as for its grade."""

    def call(self, request: dict[str, Any]) -> dict[str, Any]:
        """The JSON-RPC answer to an MCP request."""
        return rpc_error(request, NO_METHOD, "this env has no MCP tools")

    @abstractmethod
    def close(self) -> None: ...
