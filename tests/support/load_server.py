"""A small OpenEnv server that gives way in whichever manner a test chooses."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from rollout.loadtest.plan import LoadPlan
from rollout.pool.env_settings import EnvSettings


class Brittle:
    """Past `limit` open sessions it does what `then` says: refuse, slow, error, drop or a status.

    `linger` is how long a slot stays taken after its link broke, `idle` how long a link may be
    silent, and `script` decides steps by their number, counted over all sessions. A step may
    also be an exception, to send as an error, or a dict of fields for its reply. `connections`
    includes the one on which a client asks for the state, at first contact.
    """

    def __init__(self, limit=10**6, then="refuse", *, linger=0, idle=None, script=None, host=None):
        self.limit, self.then, self.linger, self.idle = limit, then, linger, idle
        self.script, self.host = script or {}, host
        self.open = self.connections = 0
        self.requests = []
        self.steps = 0
        self.url = ""

    async def socket(self, request):
        self.connections += 1
        if self.open >= self.limit and isinstance(self.then, int):
            return web.Response(status=self.then)
        excess, socket, polite = self.open >= self.limit, web.WebSocketResponse(), False
        if excess and self.then == "refuse":
            await socket.prepare(request)
            await self._error(socket, "CAPACITY_REACHED", max_sessions=self.limit)
            return socket
        self.open += 1
        try:
            with suppress(ConnectionError):
                await socket.prepare(request)
                polite = await self._converse(request, socket, self.then if excess else None)
        finally:
            if polite or not self.linger:
                self.open -= 1
            else:
                asyncio.get_running_loop().call_later(self.linger, self._release)
        return socket

    def _release(self):
        self.open -= 1

    async def _converse(self, request, socket, manner):
        while True:
            try:
                frame = await socket.receive(self.idle)
            except TimeoutError:
                await socket.close(code=1011)
                return False
            if frame.type is not web.WSMsgType.TEXT:
                return False
            message = json.loads(frame.data)
            if message["type"] == "close":
                return True
            if message["type"] == "state":
                await socket.send_json({"type": "state", "data": {"step_count": 0}})
                continue
            self.requests.append(message)
            now = None
            if message["type"] == "step":
                self.steps += 1
                now = self.script.get(self.steps, manner)
            if now == "drop":
                request.transport.abort()
                return False
            if now == "error":
                await self._error(socket, "EXECUTION_ERROR", message=self.host or "out of memory")
            elif isinstance(now, Exception):
                await self._error(socket, "EXECUTION_ERROR", message=str(now))
            elif now != "hang":
                await asyncio.sleep(1 if now == "slow" else 0)
                observation = {"hostname": self.host} if self.host else {}
                data = {"observation": observation, "reward": None, "done": False}
                data |= now if isinstance(now, dict) else {}
                await socket.send_json({"type": "observation", "data": data})

    async def _error(self, socket, code, **details):
        await socket.send_json({"type": "error", "data": {"code": code, **details}})


def plan_for(endpoints, adapter=None, **options):
    return LoadPlan(EnvSettings.of(endpoints, adapter=adapter), **options)


@asynccontextmanager
async def brittle(*arguments, **options):
    server = Brittle(*arguments, **options)
    runner = web.ServerRunner(web.Server(server.socket, access_log=None), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        yield server
    finally:
        await runner.cleanup()
