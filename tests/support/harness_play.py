"""A harness against the stand-in model, which checks that the job leaves nothing behind."""

import asyncio
import gc
import os
import threading
from contextlib import asynccontextmanager

import openai
import psutil

import rollout
from tests.support.chat_server import chat_server, halving
from tests.support.history import collect_all
from tests.support.model_play import QUICK
from tests.support.processes import until

HELLO = [{"role": "user", "content": '{"low": 1, "high": 100}'}]


def client_for(context, **options):
    http = openai.DefaultHttpxClient(verify=False)  # loading certificates takes 20 ms
    return openai.OpenAI(
        base_url=context.base_url, api_key=context.api_key, http_client=http, **options
    )


def ask(context, messages=HELLO, **options):
    with client_for(context, **options) as client:
        reply = client.chat.completions.create(model=context.model, messages=messages)
    return reply.choices[0].message.content


async def ask_async(context, messages=HELLO, **options):
    http = openai.DefaultAsyncHttpxClient(verify=False)
    async with openai.AsyncOpenAI(
        base_url=context.base_url, api_key=context.api_key, http_client=http, **options
    ) as client:
        reply = await client.chat.completions.create(model=context.model, messages=messages)
    return reply.choices[0].message.content


def halve(context):
    return {"guess": (context.observation["low"] + context.observation["high"]) // 2}


def win(context):
    while not context.done:
        context.step(halve(context))


def agent_threads():
    return {each for each in threading.enumerate() if each.name == "rollout-agent"}


def _in_use():
    own = psutil.Process()
    keepers = {each.pid for each in own.children(recursive=True) if "keeper.py" in _words(each)}
    sockets = {each.laddr for each in own.net_connections("tcp")}
    return agent_threads() | asyncio.all_tasks() | keepers | sockets


def _words(process):
    try:
        return list(map(os.path.basename, process.cmdline()))
    except psutil.Error:
        return []


@asynccontextmanager
async def nothing_left():
    """Fails if the block leaves a thread, a task, a process or a socket."""
    before = _in_use()
    yield
    if _in_use() - before:
        gc.collect()  # an agent that was stopped cannot close its client
    try:
        await until(lambda: not _in_use() - before, 20)
    except TimeoutError:
        raise AssertionError(_in_use() - before) from None


@asynccontextmanager
async def harnessed(agent, answer=halving, env="builtin:guess", *, pool=(), **options):
    """Gives the open pool, the harness and the model's server."""
    async with (
        nothing_left(),
        chat_server(answer) as server,
        rollout.Pool(env, **{"size": 4, **dict(pool)}) as opened,
    ):
        options = {"api_key_env": None, "retry": QUICK, **options}
        yield opened, rollout.Harness(agent, "m", base_url=server.url, **options), server


async def play(agent, answer=halving, env="builtin:guess", *, task=None, playing=(), **options):
    """The episode, and the requests that the model got."""
    async with harnessed(agent, answer, env, **options) as (pool, harness, server):
        [episode] = await collect_all(pool, [task or {"seed": 1}], harness, **dict(playing))
    return episode, server.bodies
