"""The interface that a session uses to play an env, whatever form the env came in."""

from abc import ABC, abstractmethod
from typing import Any

from rollout_envs.frames import NO_METHOD, Frame, rpc_error
from rollout_transports.errors import UsageError
from rollout_transports.messages import Response
from rollout_transports.wire.routes import Request

from .asgi import Caller, RunningApp
from .shim import openenv_parts


class CannotPack(UsageError):
    """The env would not play rightly beside others in one process. The run stops."""

    def __init__(self, why: str) -> None:
        super().__init__(f"this env cannot be packed, since {why}; leave out --pack (pack=True)")


class Instance(ABC):
    """One built env. `reset`, `step` and `state` each return the whole frame for the client."""

    is_per_client = False
    """Whether `set_caller` gives a different client a new env."""
    _app: RunningApp | None = None
    env: Any = None
    """The env's own object, unless it is played through an app."""

    @abstractmethod
    def reset(self, arguments: dict[str, Any]) -> Frame: ...

    @abstractmethod
    def step(self, action: dict[str, Any]) -> Frame: ...

    @abstractmethod
    def state(self) -> Frame: ...

    def set_caller(self, caller: Caller, *, check: bool = True) -> None:
        """Serve another client than the one that the env was built for.

        With `check`, raises `AuthFailed` if the env's app refuses the client.
        """
        if self._app:
            self._app.set_caller(caller, check=check)

    def app_for_requests(self, caller: Caller | None) -> RunningApp | None:
        """Return the env's app, for requests outside any session. No episode may follow."""
        if self._app:
            self._app.set_caller(caller, check=False)
            if self.env is not None and (parts := openenv_parts(self._app.app)):
                parts.answer_from(self.env)
        return self._app

    def get(self, path: str) -> Response:
        """Return the response to a GET at this env's own app, such as for its grade."""
        route, _, query = path.partition("?")
        request = Request("GET", route, query=query)
        return self._app.answer(request) if self._app else Response(404, b"", {}, {})

    def call(self, request: dict[str, Any]) -> dict[str, Any]:
        """Return the JSON-RPC reply to an MCP request."""
        return rpc_error(request, NO_METHOD, "this env has no MCP tools")

    @abstractmethod
    def close(self) -> None: ...
