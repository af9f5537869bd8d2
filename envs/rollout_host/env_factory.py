"""Builds envs, and answers requests outside any session, from the object that was imported."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rollout_transports.errors import UsageError
from rollout_transports.messages import Response, encode
from rollout_transports.wire.openapi import Api
from rollout_transports.wire.routes import Request, Routes

from .asgi import Caller, RunningApp
from .env_objects import OpenEnv, PlainEnv, app_for, is_openenv
from .event_loop import LazyLoop
from .instance import CannotPack, Instance
from .settings import HostSettings
from .shim import openenv_parts
from .wsgi import WsgiApp, is_wsgi


class EnvFactory:
    """Wraps an env, an env's class, an app, or a function that returns one of those.

    `reseed` is called where a server's start-up would end and a session's own code would begin.
    Raises `UsageError` if `loaded` is none of those things.
    """

    def __init__(self, loaded: Any, settings: HostSettings, reseed: Callable[[], None]) -> None:
        loaded = WsgiApp(loaded) if is_wsgi(loaded) else loaded
        self._loaded, self._settings, self._reseed = loaded, settings, reseed
        self._routes: Routes | None = None
        self._api = Api()
        self._app: Any = None
        self.is_app = _is_app(loaded)
        """Whether the object is an app, which can answer HTTP requests with no env built."""
        if self.is_app:
            self._find_routes(loaded)
        elif inspect.isclass(loaded) and is_openenv(loaded):
            self._app = app_for(loaded, loaded)  # once, and not for each episode
        elif not (_is_env(loaded) or (callable(loaded) and not inspect.isclass(loaded))):
            raise _not_an_env(settings, loaded)

    def build(self, loop: LazyLoop, caller: Caller | None) -> Instance:
        """Build an env. Raises `AuthFailed` if there is a `caller` and the app refuses it."""
        if not self.is_app:
            self._reseed()
        made, wire = self._make(loop), self._settings.wire
        if _is_app(made):
            app, env = made, None
        elif is_openenv(made):
            factory = self._loaded if callable(self._loaded) else lambda: made
            app, env = self._app or app_for(made, factory), made
        else:
            return PlainEnv(made, wire, loop)
        routes = self._find_routes(app) if env is None else None
        running = RunningApp(app, loop, caller)
        if caller:
            running.set_caller(caller, check=True)
        if app is self._loaded:
            self._reseed()
        use_socket = routes is None or routes.is_stock or self._settings.transport != "http"
        if use_socket and (parts := openenv_parts(app)):
            return OpenEnv(parts.factory() if env is None else env, parts, running, wire)
        from .custom_apps import HttpAppEnv, SocketAppEnv

        if routes is None:
            return SocketAppEnv(running, wire)
        return HttpAppEnv(running, wire, self._api)

    def another_like(self, built: Instance, loop: LazyLoop) -> Instance:
        """Build one more env, to play in the same process as `built` and with the same app.

        Raises `CannotPack` if the env does not allow that.
        """
        if not isinstance(built, OpenEnv | PlainEnv):
            raise CannotPack("it is an app with routes of its own")
        if not getattr(built.env, "SUPPORTS_CONCURRENT_SESSIONS", True):
            raise CannotPack("its class does not set SUPPORTS_CONCURRENT_SESSIONS = True")
        self._reseed()
        made = built.parts.factory() if isinstance(built, OpenEnv) else self._make(loop)
        if made is built.env:
            raise CannotPack("all its sessions would play one object")
        return built.copy_for(made)

    def answer(
        self, request: Request, loop: LazyLoop, caller: Caller | None, built: Instance | None = None
    ) -> Response:
        """Answer a request outside any session, such as for the schema or the tasks.

        `built` is the env that this process already has, if it is a fork of a template.
        """
        routes = (self._routes.reset, self._routes.step) if self._routes else ()
        episode_paths = "/reset", "/step", *(route.path for route in routes)
        if any(_matches_route(request.path, path) for path in episode_paths):
            why = "this host keeps an env for each WebSocket; leave out --transport http"
            return Response(426, encode({"detail": why}), {}, {})
        handler = self.request_handler(loop, caller, built)
        if isinstance(handler, RunningApp):
            return handler.answer(request)
        assert isinstance(handler, PlainEnv)
        status, body = (200, handler.schema()) if request.path == "/schema" else (404, {})
        if built is None:
            handler.close()
        return Response(status, encode(body), {}, {})

    def request_handler(
        self, loop: LazyLoop, caller: Caller | None, built: Instance | None = None
    ) -> RunningApp | Instance:
        """Return what answers requests outside any session: the env's app, or else the env."""
        if built is not None:
            return built.app_for_requests(caller) or built
        made = self._make(loop)
        if _is_app(made) or is_openenv(made):
            return RunningApp(made if _is_app(made) else app_for(made, lambda: made), loop, caller)
        return PlainEnv(made, self._settings.wire, loop)

    def _make(self, loop: LazyLoop) -> Any:
        made = self._loaded
        if inspect.isclass(made) or not (_is_app(made) or _is_env(made)):
            made = loop.run(made()) if inspect.iscoroutinefunction(made) else made()
            made = WsgiApp(made) if is_wsgi(made) else made
        if not (_is_app(made) or _is_env(made)):
            raise _not_an_env(self._settings, made)
        return made

    def _find_routes(self, app: Any) -> Routes | None:
        """Return an app's HTTP routes, or `None` if it is played only over its WebSocket."""
        if self._routes is None and (self._settings.transport == "http" or not openenv_parts(app)):
            document = None
            with suppress(Exception):  # it is not FastAPI's, or has a model with no schema
                document = app.openapi()
            api, wire = Api(document), self._settings.wire
            paths = [getattr(each, "path", None) for each in getattr(app, "routes", ())]
            paths += api.paths
            if api.find("step", "POST") or wire.step_route or "/step" in paths or not paths:
                self._routes, self._api = Routes(wire, api), api
            elif "/ws" not in paths:
                raise UsageError(
                    f"{self._settings.spec} has no /step and no /ws; name its routes with --wire "
                    "step_route=/PATH and reset_route=/PATH, or if it adds them as it starts, "
                    "run its own server with --command"
                )
            if not openenv_parts(app):
                from . import custom_apps  # noqa: F401  # once, and not in each worker
        return self._routes


def _matches_route(path: str, route: str) -> bool:
    """Return whether a path matches a route, which may have parts such as `{env_id}`."""
    parts = map(re.escape, re.split(r"\{\w+\}", route.rstrip("/")))
    return bool(re.fullmatch("[^/]+".join(parts), path.rstrip("/")))


def _is_env(loaded: Any) -> bool:
    return all(callable(getattr(loaded, name, None)) for name in ("reset", "step"))


def _is_app(loaded: Any) -> bool:
    if inspect.isclass(loaded) or not callable(loaded) or _is_env(loaded):
        return False
    with suppress(ValueError):
        return {"receive", "send"} <= inspect.signature(loaded).parameters.keys()
    return False


def _not_an_env(settings: HostSettings, loaded: Any) -> UsageError:
    what = loaded.__name__ if inspect.isclass(loaded) else f"a {type(loaded).__name__}"
    return UsageError(
        f"{settings.spec} gives {what}, which has no reset and step; name an env's class, a "
        "function that makes one, or its app"
    )
