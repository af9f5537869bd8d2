"""The viewer's web server, on loopback. No request can name a file."""

import json
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import anyio
from aiohttp import web

from rollout_envs.listening import Listener, names_loopback
from rollout_transports.errors import UsageError

from .episode_index import EpisodeIndex

_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


@asynccontextmanager
async def serving(index: EpisodeIndex, listener: Listener) -> AsyncIterator[str]:
    """Serve the page, and give its URL. The random path keeps the machine's other users out."""
    root = f"/{secrets.token_urlsafe(16)}/"
    one_thread = anyio.CapacityLimiter(1)

    async def handle(answer: Callable[[web.Request], Any], request: web.Request) -> web.Response:
        host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
        # Another site's name can be made to resolve to loopback, and is then the Host.
        if not names_loopback(host) or listener.refusal("", origin, host):
            return _response(403, "text/plain", f"this viewer is at {listener.url} alone")
        limiter = None if answer is episode else one_thread  # one episode need not await a search
        try:
            got = await anyio.to_thread.run_sync(answer, request, limiter=limiter)
        except (UsageError, OSError) as error:
            return _response(409, "text/plain", str(error))
        if isinstance(got, str):
            return _response(200, "text/html", got)
        return _response(200, "application/json", json.dumps(got))

    def listing(request: web.Request) -> Any:
        start = request.query.get("start", "")
        return index.listing(request.query, int(start[:19]) if start.isdecimal() else 0)

    def episode(request: web.Request) -> Any:
        return index.episode(request.query.get("id", ""))

    app = web.Application()
    app.router.add_get(root, partial(handle, lambda _: index.page()))
    app.router.add_get(f"{root}revision", partial(handle, lambda _: index.update()))
    app.router.add_get(f"{root}episodes", partial(handle, listing))
    app.router.add_get(f"{root}episode", partial(handle, episode))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener.socket).start()
        yield listener.url + root
    finally:
        await runner.cleanup()


def _response(status: int, kind: str, text: str) -> web.Response:
    body = text.encode(errors="backslashreplace")
    return web.Response(
        status=status, body=body, content_type=kind, charset="utf-8", headers=_HEADERS
    )
