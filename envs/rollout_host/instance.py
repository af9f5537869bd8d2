"""One env as a session sees it, whatever form it came in. Each method returns a whole frame."""

from abc import ABC, abstractmethod
from typing import Any

from rollout_envs.frames import NO_METHOD, Frame, rpc_error
from rollout_transports.messages import Response
from rollout_transports.wire.routes import Request

from .asgi import Caller, RunningApp
from .shim import inside


class Instance(ABC):
    is_per_client = False
    """Whether `admit` gives another client a new env."""
    _app: RunningApp | None = None
    _env: Any = None

    @abstractmethod
    def reset(self, arguments: dict[str, Any]) -> Frame: ...

    @abstractmethod
    def step(self, action: dict[str, Any]) -> Frame: ...

    @abstractmethod
    def state(self) -> Frame: ...

    def admit(self, caller: Caller, *, check: bool = True) -> None:
        """Serve this client, in a fork of the process that built the env for another."""
        if self._app:
            self._app.admit(caller) if check else self._app.speak_for(caller)

    def describing_app(self, caller: Caller | None) -> RunningApp | None:
        """Its app, for requests that concern no session. The process must play no episode after."""
        if self._app:
            self._app.speak_for(caller)
            if self._env is not None and (parts := inside(self._app.app)):
                parts.answer_from(self._env)
        return self._app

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
