"""A stand-in model that bills known amounts, on an env whose episodes have a chosen length."""

import json
from contextlib import asynccontextmanager

import anyio

import rollout
from tests.support.chat_server import chat_server, completion

PRICE = {"input": 100, "cached": 10, "output": 1000}
USAGE = {
    "prompt_tokens": 60,
    "completion_tokens": 6,
    "prompt_tokens_details": {"cached_tokens": 20},
    "completion_tokens_details": {"reasoning_tokens": 4},
}
CALL = (40 * 100 + 20 * 10 + 6 * 1000) / 1e6
"""The dollars of one reply."""


def counts(calls):
    return {"prompt": 60 * calls, "completion": 6 * calls, "cached": 20 * calls} | {
        "reasoning": 4 * calls
    }


def reply(body):
    text = 'Good. {"score": 1}' if body["model"] == "judge" else json.dumps({"wait_seconds": 0})
    return completion(text, usage=USAGE)


@asynccontextmanager
async def billing(answer=reply, *, latency=0, slots=10_000):
    """Its `model` and `judge` make priced ones. It answers `slots` at once, and queues the rest."""
    room = anyio.Semaphore(slots)

    async def delayed(body):
        async with room:
            await anyio.sleep(latency)
        return answer(body)

    async with chat_server(delayed) as server:
        given = {"base_url": server.url, "price": PRICE}
        server.model = lambda **more: rollout.ModelPolicy("m", **given | more)
        server.judge = lambda **more: rollout.Judge("judge", rubric="Any.", **given | more)
        yield server


async def idle(episode):
    return {"wait_seconds": 0}


async def play(policy, episodes=4, steps=2, env="builtin:wait", **options):
    """Return the result, with the episodes that this call played as `played`."""
    played = []
    options = {"missing_reward": 0, "on_episode": played.append} | options
    tasks = [{"seed": n, "steps": steps} for n in range(episodes)]
    result = await rollout.run(env, policy, tasks=tasks, **options)
    result.played = played
    return result
