"""A WebSocket server that answers each step as its action says, rightly or wrongly."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed


def observation(fields=None, **envelope):
    data = {"observation": fields or {}, "reward": 1.0, "done": False, **envelope}
    return json.dumps({"type": "observation", "data": data})


class Scripted:
    """`script(socket, action)` answers steps. Without one, the action's `reply` is sent."""

    def __init__(self, script):
        self.script = script
        self.received = []
        self.sockets = set()
        self.accepted = self.most_open = 0

    async def handle(self, socket):
        self.accepted += 1
        self.sockets.add(socket)
        self.most_open = max(self.most_open, len(self.sockets))
        try:
            with suppress(ConnectionClosed):
                async for text in socket:
                    request = json.loads(text)
                    self.received.append(request)
                    if request["type"] == "close":
                        break
                    await self._answer(socket, request)
        finally:
            self.sockets.discard(socket)

    async def _answer(self, socket, request):
        if request["type"] == "state":
            await socket.send('{"type":"state","data":{}}')
        elif request["type"] == "reset":
            await socket.send(observation(request["data"]))
        elif self.script:
            await self.script(socket, request["data"])
        else:
            await socket.send(request["data"].get("reply", observation(request["data"])))

    @property
    def steps(self):
        return [request["data"] for request in self.received if request["type"] == "step"]


@asynccontextmanager
async def scripted(script=None, *, port=0, **options):
    state = Scripted(script)
    async with serve(state.handle, "127.0.0.1", port, close_timeout=0.1, **options) as server:
        state.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield state


@asynccontextmanager
async def raw_server(response):
    """Answers every connection with these bytes."""

    async def answer(reader, writer):
        with suppress(OSError, EOFError):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(response)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
