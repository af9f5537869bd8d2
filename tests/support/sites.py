"""Web servers and a proxy on loopback, which record all that they are sent."""

import asyncio
import json
import ssl
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from time import monotonic
from urllib.parse import urlsplit

import trustme
from aiohttp import web

from rollout import Pool, RetryPolicy

NO_RETRY = RetryPolicy(attempts=1)


async def play_once(target, **options):
    """One reset and one step, against `tiny_env`."""
    async with Pool(target, size=1, **options) as pool, pool.session() as env:
        await env.reset()
        return await env.step({"add": 1})


async def tiny_env(request):
    """The least that passes for an OpenEnv server, over both transports."""
    result = {"observation": {"path": request.path}, "reward": 1, "done": True}
    if not request.path.endswith("/ws"):
        return web.json_response({**result, "done": request.path.endswith("/step")})
    socket = web.WebSocketResponse()
    await socket.prepare(request)
    async for frame in socket:
        kind = json.loads(frame.data)["type"]
        if kind == "close":
            break
        label = "state" if kind == "state" else "observation"
        await socket.send_json({"type": label, "data": {**result, "done": kind == "step"}})
    return socket


def answering(status, text="", **headers):
    async def handler(request):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return web.Response(status=status, text=text, headers=named)

    return handler


async def hang_up(request):
    request.transport.abort()
    return web.Response()


def in_turn(*handlers):
    """One handler for each request, and the last for all the rest."""
    waiting = list(handlers)

    async def handler(request):
        return await (waiting.pop(0) if len(waiting) > 1 else waiting[0])(request)

    return handler


@dataclass
class Seen:
    path: str
    headers: dict
    at: float
    peer: tuple


class Site:
    def __init__(self, handler):
        self.handler = handler
        self.seen = []
        self.url = self.port = None

    def values(self, header):
        return {each.headers.get(header) for each in self.seen}

    async def _handle(self, request):
        peer = request.transport.get_extra_info("peername")
        self.seen.append(Seen(request.path_qs, request.headers.copy(), monotonic(), peer))
        return await self.handler(request)


class Proxy:
    """Knows only the names in `routes`, each a loopback port. `heads` is what it could read."""

    def __init__(self):
        self.routes = {}
        self.heads = []
        self.refusal = None
        self.url = None
        self._tasks = set()

    async def serve(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        with suppress(OSError, EOFError, asyncio.CancelledError):
            head = await reader.readuntil(b"\r\n\r\n")
            self.heads.append(head.decode())
            method, target, _ = head.decode().split(" ", 2)
            port = self.routes.get(urlsplit(target if "://" in target else f"//{target}").hostname)
            if self.refusal or not port:
                writer.write(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\n\r\n" % (self.refusal or 502))
            else:
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
                if method == "CONNECT":
                    writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
                else:
                    far_writer.write(head)
                await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))
        writer.close()


async def _copy(reader, writer):
    try:
        while data := await reader.read(65536):
            writer.write(data)
    finally:
        writer.close()


class Network(AsyncExitStack):
    """Sites with certificates from one test authority. Named ones are behind `proxy`."""

    def __init__(self, folder):
        super().__init__()
        self.proxy = Proxy()
        self.ca_file = str(folder / "ca.pem")
        self._authority = trustme.CA()
        self._authority.cert_pem.write_to_path(self.ca_file)

    async def __aenter__(self):
        server = await asyncio.start_server(self.proxy.serve, "127.0.0.1", 0)
        self.proxy.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        self.callback(server.close)
        self.callback(lambda: [task.cancel() for task in self.proxy._tasks])
        return self

    def server_context(self, name):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._authority.issue_cert(name).configure_cert(context)
        return context

    async def site(self, handler=tiny_env, *, tls=False, name=None, certified=None):
        site = Site(handler)
        context = self.server_context(certified or name or "127.0.0.1") if tls else None
        server = web.Server(site._handle, access_log=None, handler_cancellation=True)
        runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await runner.setup()
        self.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
        site.port = runner.addresses[0][1]
        site.url = f"http{'s' * tls}://{name or f'127.0.0.1:{site.port}'}"
        if name:
            self.proxy.routes[name] = site.port
        return site
