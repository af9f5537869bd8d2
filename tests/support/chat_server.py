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


def response(*output, **top):
    """A reply of the Responses API. An item that is a string stands for a message."""

    def message(text):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        said = {"type": "message", "id": "msg_1", "role": "assistant", "content": content}
        return said | {"status": "completed"}

    usage = {"input_tokens": 10, "output_tokens": 3, "total_tokens": 13}
    usage["input_tokens_details"] = {"cached_tokens": 4, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 2}
    return {
        "id": "resp_1",
        "object": "response",
        "created_at": 0,
        "model": "m",
        "error": None,
        "status": "completed",
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "output": [message(each) if isinstance(each, str) else each for each in output],
        "usage": usage,
        **top,
    }


def generated(ids, most):
    kept, reason = ids[:most], "length" if len(ids) > most else "stop"
    logprobs = {"token_logprobs": [-0.5] * len(kept)}
    return {"choices": [{"token_ids": kept, "logprobs": logprobs, "finish_reason": reason}]}


def halving(body):
    """Plays the guess env perfectly."""
    seen = json.loads(body["messages"][-1]["content"])
    return f'I will halve it. {{"guess": {(seen["low"] + seen["high"]) // 2}}}'


@asynccontextmanager
async def chat_server(answer, *, context=None, **listening):
    """`answer(body)` gives the model's text, a whole completion, or an aiohttp response.

    With a `context`, it takes token ids too, and `answer` may give a list of ids.
    """
    server = SimpleNamespace(bodies=[], headers=[], url=None, model={})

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
        if isinstance(reply, list):
            return web.json_response(generated(reply, body["max_tokens"]))
        whole = response if request.path == "/v1/responses" else completion
        return web.json_response(whole(reply) if isinstance(reply, str) else reply)

    async def list_models(request):
        return web.json_response({"data": [{"id": "m", "max_model_len": context, **server.model}]})

    app = web.Application(client_max_size=2**24)
    app.router.add_post("/v1/chat/completions", handle)
    app.router.add_post("/v1/responses", handle)
    if context:
        app.router.add_post("/v1/completions", handle)
        app.router.add_get("/v1/models", list_models)
    running = TestServer(app, host="127.0.0.1")
    await running.start_server(**listening)
    async with running:
        server.url = f"{running.scheme}://127.0.0.1:{running.port}/v1"
        yield server
