"""Forwards the HTTP requests that need no session to whichever server answers."""

import asyncio
import itertools

from aiohttp import web

from rollout_envs.serving import error_response
from rollout_transports.concurrency import TaskOwner
from rollout_transports.connector import Connector
from rollout_transports.endpoint import redact

from ..pool.pool import Pool
from ..pool.retries import ask_patiently

_PROXY_STATUSES = (401, 403, 407, 429, 502, 503, 504)


class Upstream:
    """The servers behind the gateway, for requests such as for the schema or the tasks."""

    def __init__(self, pool: Pool) -> None:
        context = pool.context
        self._pool, self._settings = pool, context.settings
        self._servers = [Connector(each, context.settings.links) for each in context.endpoints]
        self._has_answered = False
        self._rotation = itertools.cycle(self._servers)

    async def is_up(self) -> bool:
        """Return whether any server answers, without waiting for those that are silent."""
        tasks = TaskOwner()
        try:
            for up in asyncio.as_completed([tasks.spawn(each.is_up()) for each in self._servers]):
                if await up:
                    return True
            return False
        finally:
            await tasks.aclose()

    async def health(self, request: web.Request) -> web.Response:
        if await self.is_up():
            return web.json_response({"status": "healthy"})
        return web.json_response({"status": "no server answers behind the gateway"}, status=503)

    async def schema(self, request: web.Request) -> web.Response:
        if self._settings.is_standard:
            return await self.forward(request)
        schema = await self._pool.schema()
        return web.json_response(schema) if schema else error_response(404, "the env has no schema")

    async def forward(self, request: web.Request) -> web.Response:
        """Forward a request that changes nothing, trying each server in turn."""
        body = await request.read() if request.method == "POST" else None
        rotation = itertools.cycle(self._servers)
        return await ask_patiently(
            self._settings.retry,
            lambda: self._send(next(rotation), request.path, body),
            answered=self._has_answered,
        )

    async def forward_once(self, path: str, body: bytes) -> web.Response:
        return await self._send(next(self._rotation), path, body)

    async def aclose(self) -> None:
        for server in self._servers:
            await server.aclose()

    async def _send(self, server: Connector, path: str, body: bytes | None) -> web.Response:
        """Forward a request. No header passes in either direction, except the reply's type."""
        reply = await server.http.fetch(path, body, server.settings.reply_timeout)
        self._has_answered = True
        if reply.status in _PROXY_STATUSES or 300 <= reply.status < 400:
            raise server.http.rejection(reply)
        content = reply.body
        if reply.status != 200 or path == "/mcp":  # error pages often echo the request
            content = redact(server.endpoint, content.decode(errors="replace")).encode()
        is_json = "json" in reply.headers.get("content-type", "")
        kind = "application/json" if is_json else "text/plain"
        return web.Response(status=reply.status, body=content, content_type=kind)
