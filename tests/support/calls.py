"""Asks for a harness's model calls directly, with no agent and no proxy."""

import json
from contextlib import asynccontextmanager

from rollout import Episode, ModelPolicy
from rollout.agents.harness.calls import served_calls
from rollout.models.apis.chat import ChatApi
from tests.support.chat_server import chat_server
from tests.support.model_play import QUICK


class _Calls(ModelPolicy):
    async def _open_player(self, server, tokenizer, stack):
        self.answerer = served_calls(server, self.options, tokenizer)


def asker(answerer):
    """`ask(messages, **fields)` gives a turn of `ask.episode`. Each request is new JSON."""

    async def ask(messages, *, tools=(), most=None, choices=1, **fields):
        body = {"messages": messages, "tools": tools, "max_tokens": most, "n": choices, **fields}
        return await answer(ChatApi().read(json.loads(json.dumps(body))))

    ask.episode = Episode({}, outcome="done", reward=1.0)
    answer = answerer(ask.episode)
    return ask


@asynccontextmanager
async def answering(answer, **options):
    """An `asker` of the stand-in, whose requests are in `ask.bodies`."""
    async with (
        chat_server(answer, context=10**5) as server,
        _Calls("m", base_url=server.url, api_key_env=None, retry=QUICK, **options) as policy,
    ):
        ask = asker(policy.answerer)
        ask.bodies = server.bodies
        yield ask


def user(text):
    return {"role": "user", "content": text}


def said(turn, arguments=None):
    """A turn as a plain client sends it back, perhaps with other arguments."""
    calls = [
        {"id": each["id"], "type": "function", "function": dict(each["function"])}
        for each in turn.tool_calls
    ]
    for each in calls if arguments else ():
        each["function"]["arguments"] = arguments
    return {"role": "assistant", "content": turn.text or None} | {"tool_calls": calls or None}
