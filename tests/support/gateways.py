"""A gateway on the test's own loop, bare frames to send it, and the stock client's episodes."""

import json
from collections import Counter
from contextlib import asynccontextmanager

import pytest
from websockets import ConnectionClosed
from websockets.asyncio.client import connect
from websockets.sync.client import connect as sync_connect

import rollout
from rollout.gateway.server import serve
from rollout.pool.env_settings import EnvSettings
from rollout_envs.listening import listen
from rollout_transports.concurrency import run_concurrently
from tests.support import history


@asynccontextmanager
async def gateway(targets, *, size=64, token=None, yield_after=0, **settings):
    """Yields its URL and its pool."""
    listener = listen("127.0.0.1", 0, token=token)
    with listener.socket:
        described = EnvSettings.of(targets, size=size, **settings)
        async with serve(described, listener, yield_after=yield_after) as pool:
            yield listener.url, pool


def socket_to(url, query="", **options):
    return connect(f"ws{url[4:]}/ws{query}", proxy=None, **options)


def assert_closes_on_a_huge_frame(url):
    """Resets, then sends a frame over the limit.

    The asyncio client can crash when a server hangs up in the middle of a long write.
    """
    with sync_connect(f"ws{url[4:]}/ws", proxy=None) as socket:
        socket.send(json.dumps({"type": "reset", "data": {}}))
        socket.recv()
        with pytest.raises(ConnectionClosed):
            socket.send(json.dumps({"type": "step", "data": {"say": "x" * 2**24}}))
            socket.recv()


async def send(socket, kind, **data):
    await socket.send(json.dumps({"type": kind} | ({} if kind == "state" else {"data": data})))


async def ask(socket, kind, **data):
    await send(socket, kind, **data)
    return json.loads(await socket.recv())["data"]


async def stock_verdicts(url, episodes, *, at_once=8, seeded=True):
    """How many episodes the stock client gets right, gets wrong, and fails. It never retries."""
    from tests.support.clients import GenericEnvClient

    tasks, verdicts = iter(history.seeds(episodes)), Counter()

    async def play(task):
        episode = rollout.Episode(task)
        async with GenericEnvClient(base_url=url) as client:
            episode.first = result = await client.reset(**task)
            while not result.done:
                result = await client.step(action := await history.policy(episode))
                step = rollout.Step(action, result.observation, result.reward, result.done)
                episode.steps.append(step)
        return len(episode.steps) == 10 and history.is_genuine(episode, seeded=seeded)

    async def work():
        for task in tasks:
            try:
                verdicts["right" if await play(task) else "wrong"] += 1
            except Exception:
                verdicts["failed"] += 1

    await run_concurrently(work() for _ in range(at_once))
    return verdicts
