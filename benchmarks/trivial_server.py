"""A server that does almost nothing, in another process, so that the client is what is measured.

Its replies are 280 bytes. A step whose action has `pad` gets a reply of that many bytes more.
Under `/deflate` it agrees to compression, as the real server does.
`POST /cut` aborts every socket, and `GET /dials` tells how clients have dialled since.
"""

import asyncio
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from aiohttp import WSMsgType, web

from rollout_transports.open_files import reserve_files

MOST_SESSIONS = 16_384 + 256
_STATE = '{"type":"state","data":{"episode_id":null,"step_count":0}}'


@contextmanager
def trivial_server() -> Iterator[str]:
    command = [sys.executable, "-m", "benchmarks.trivial_server"]
    root = Path(__file__).parents[1]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


@cache
def _reply(pad: int) -> str:
    observation = {"metadata": {}, "text": "x" * (152 + pad), "total": 12, "board": [0, 1, 2, 3, 4]}
    data = {"observation": observation, "reward": 1.0, "done": False}
    return json.dumps({"type": "observation", "data": data}, separators=(",", ":"))


_sockets: set[asyncio.Transport] = set()
_silent: set[asyncio.Transport] = set()  # accepted, and yet to send a first message
_dials = {"count": 0, "most_at_once": 0}


async def _session(request: web.Request) -> web.WebSocketResponse:
    compress = request.path.startswith("/deflate")
    socket, transport = web.WebSocketResponse(compress=compress), request.transport
    _sockets.add(transport)
    _silent.add(transport)
    _dials["count"] += 1
    _dials["most_at_once"] = max(_dials["most_at_once"], len(_silent))
    try:
        await socket.prepare(request)
        async for message in socket:
            _silent.discard(transport)
            if message.type is not WSMsgType.TEXT or '"close"' in message.data:
                break
            pad = json.loads(message.data)["data"]["pad"] if '"pad"' in message.data else 0
            await socket.send_str(_STATE if '"state"' in message.data else _reply(pad))
    finally:
        _sockets.discard(transport)
        _silent.discard(transport)
    return socket


async def _cut(request: web.Request) -> web.Response:
    for transport in list(_sockets):
        transport.abort()
    _dials.update(count=0, most_at_once=0)
    return web.json_response({})


async def _report_dials(request: web.Request) -> web.Response:
    return web.json_response(_dials)


async def _health(request: web.Request) -> web.Response:
    return web.json_response({"status": "healthy"})


async def _main() -> None:
    reserve_files(MOST_SESSIONS)
    app = web.Application()
    app.add_routes(
        [web.get("/ws", _session), web.get("/deflate/ws", _session), web.get("/health", _health)]
    )
    app.add_routes([web.post("/cut", _cut), web.get("/dials", _report_dials)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.sleep(3600)  # bounds the life of a server whose benchmark was killed


if __name__ == "__main__":
    asyncio.run(_main())
