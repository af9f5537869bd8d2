"""The private names of openenv and FastAPI that hosting needs. Each is covered by a test."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any


@dataclass(frozen=True)
class OpenEnvParts:
    """The parts of an app from openenv's `create_app`, which let the host play it directly."""

    factory: Callable[[], Any]
    action_class: Any
    mcp_handler: Callable[..., Any] | None
    server: Any

    def answer_from(self, env: Any) -> None:
        """Have the app use this env for each HTTP request, where it would build a new one."""
        self.server._env_factory = wraps(self.factory, updated=())(lambda: env)


def openenv_parts(app: Any) -> OpenEnvParts | None:
    """Return an app's parts, or `None` if its `/ws` is not openenv's own.

    Only the closure of that route leads to openenv's server object.
    """
    module = sys.modules.get("openenv.core.env_server.http_server")
    for route in _routes(app) if module else ():
        if getattr(route, "path", None) == "/ws":
            cells = _closure(getattr(route, "endpoint", None))
            if not isinstance(server := cells.get("self"), vars(module)["HTTPEnvServer"]):
                return None
            return OpenEnvParts(
                server._env_factory, server.action_cls, cells.get("mcp_handler"), server
            )
    return None


@contextmanager
def replacing_socket_handlers(app: Any, handler: Callable[..., Any]) -> Iterator[None]:
    """Have an app's WebSocket routes call `handler`, after their middleware and dependencies."""
    with ExitStack() as stack:
        for route in _routes(app):
            if type(route).__name__ == "APIWebSocketRoute":
                stack.callback(setattr, route.dependant, "call", route.dependant.call)
                route.dependant.call = handler
        yield


def _routes(app: Any) -> Any:
    """Return an app's routes, looking through any middleware that wraps it."""
    return getattr(app, "routes", None) or (_routes(app.app) if hasattr(app, "app") else ())


def _closure(function: Any) -> dict[str, Any]:
    if not (cells := getattr(function, "__closure__", None)):
        return {}
    names = function.__code__.co_freevars
    return {name: cell.cell_contents for name, cell in zip(names, cells, strict=True)}
