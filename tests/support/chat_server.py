"""A scripted stand-in for an OpenAI-compatible server, for faults that a real one will not make."""

import inspect
import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

from aiohttp import web
from aiohttp.test_utils import TestServer


def completion(text, *, message=(), choice=(), **top):
    message = {"role": "assistant", "content": text, **dict(message)}
    return {
        "choices": [{"message": message, "finish_reason": "stop", **dict(choice)}],
        "usage": {"prompt_tokens": 10, "completion_tokens": 3},
        **top,
    }


def halving(body):
    """Plays the guess env perfectly."""
    seen = json.loads(body["messages"][-1]["content"])
    return f'I will halve it. {{"guess": {(seen["low"] + seen["high"]) // 2}}}'


@asynccontextmanager
async def chat_server(answer):
    """`answer(body)` gives the model's text, a whole completion, or an aiohttp response."""
    server = SimpleNamespace(bodies=[], headers=[], url=None)

    async def handle(request):
        server.bodies.append(body := await request.json())
        server.headers.append(request.headers)
        reply = answer(body)
        reply = await reply if inspect.iscoroutine(reply) else reply
        if reply is None:
            request.transport.abort()
            return web.Response()
        if isinstance(reply, web.Response):
            return reply
        return web.json_response(completion(reply) if isinstance(reply, str) else reply)

    app = web.Application()
    app.router.add_post("/v1/chat/completions", handle)
    async with TestServer(app, host="127.0.0.1") as running:
        server.url = f"http://127.0.0.1:{running.port}/v1"
        yield server
