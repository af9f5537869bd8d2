"""The private names of openenv, FastAPI and asyncio that hosting needs, each under a test."""

import asyncio
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any


@dataclass(frozen=True)
class Inside:
    """What an app from openenv's `create_app` was made of."""

    factory: Callable[[], Any]
    action_class: Any
    mcp_handler: Callable[..., Any] | None
    server: Any

    def answer_from(self, env: Any) -> None:
        """Have the app use this env for each HTTP request, where it would build a new one."""
        self.server._env_factory = wraps(self.factory, updated=())(lambda: env)


def inside(app: Any) -> Inside | None:
    """`None` if its `/ws` is not openenv's own. Only that route's closure leads to the server."""
    module = sys.modules.get("openenv.core.env_server.http_server")
    for route in _routes(app) if module else ():
        if getattr(route, "path", None) == "/ws":
            cells = _closure(getattr(route, "endpoint", None))
            if not isinstance(server := cells.get("self"), vars(module)["HTTPEnvServer"]):
                return None
            return Inside(server._env_factory, server.action_cls, cells.get("mcp_handler"), server)
    return None


@contextmanager
def replacing_sockets(app: Any, handler: Callable[..., Any]) -> Iterator[None]:
    """Have its WebSocket routes call `handler`, after their middleware and dependencies."""
    with ExitStack() as stack:
        for route in _routes(app):
            if type(route).__name__ == "APIWebSocketRoute":
                stack.callback(setattr, route.dependant, "call", route.dependant.call)
                route.dependant.call = handler
        yield


def _routes(app: Any) -> Any:
    """Middleware may be wrapped around the app, which it then holds as `app`."""
    return getattr(app, "routes", None) or (_routes(app.app) if hasattr(app, "app") else ())


def _closure(function: Any) -> dict[str, Any]:
    if not (cells := getattr(function, "__closure__", None)):
        return {}
    names = function.__code__.co_freevars
    return {name: cell.cell_contents for name, cell in zip(names, cells, strict=True)}


def wakeup_pipe(loop: asyncio.AbstractEventLoop) -> list[int]:
    """The descriptors by which other threads wake the loop."""
    own: Any = loop
    return [own._ssock.fileno(), own._csock.fileno()]


def renew_wakeup_pipe(loop: asyncio.AbstractEventLoop) -> None:
    """Or a clone and its parent would take each other's wake-ups."""
    own: Any = loop
    own._close_self_pipe()
    own._make_self_pipe()
