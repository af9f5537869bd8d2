"""A stand-in for a model server in a process of its own, with a fixed number of slots."""

import asyncio
import json
import os
from collections import Counter

from tests.support.chat_server import completion
from tests.support.processes import Server


def replica(*, slots, latency):
    """Each of its replies is a wrong guess, after the id of its process."""
    env = {"SLOTS": str(slots), "LATENCY": str(latency)}
    return Server("tests.support.replica_app:app", "--lifespan", "off", env=env)


def share_at_home(episodes):
    """The share of turns that were answered by the replica that their episode used most."""
    counts = [Counter(turn.text.split()[0] for turn in each.turns) for each in episodes]
    return sum(max(each.values()) for each in counts) / sum(each.total() for each in counts)


def app():
    slots, latency = asyncio.Semaphore(int(os.environ["SLOTS"])), float(os.environ["LATENCY"])
    reply = json.dumps(completion(f'{os.getpid()} {{"guess": 0}}')).encode()

    async def serve(scope, receive, send):
        while (await receive()).get("more_body"):
            pass
        if is_post := scope["method"] == "POST":
            async with slots:
                await asyncio.sleep(latency)
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": reply if is_post else b"{}"})

    return serve
