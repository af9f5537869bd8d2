"""The process under test. It plays every lane at once, and now and then blocks its own loop."""

import asyncio
import time
import warnings
from contextlib import AsyncExitStack
from multiprocessing.connection import Connection

import rollout
from tests.support import history

from .audit import HARM_AT, PENALTY, Audit, Lane

STEP_TIMEOUT = 6
STALL = STEP_TIMEOUT + 1


async def play(lane: Lane, audit: Audit) -> None:
    async def function(episode: rollout.Episode) -> dict:
        harm = lane.harm_in(episode.task["seed"]) if len(episode.steps) == HARM_AT else {}
        return await history.policy(episode) | {"echo": len(episode.steps)} | harm

    timeouts = rollout.Timeouts(keepalive=2, step=STEP_TIMEOUT)
    pool = rollout.Pool(lane.endpoints, size=lane.size, timeouts=timeouts, transport=lane.transport)
    async with pool, AsyncExitStack() as stack:
        policy = function
        if lane.model:
            model = rollout.ModelPolicy("m", base_url=lane.model, forfeit_reward=PENALTY)
            policy = await stack.enter_async_context(model)
        async with rollout.collect(pool, policy, audit.tasks(lane), penalty=PENALTY) as groups:
            async for group in groups:
                audit.check(lane, group.episodes[0])
    audit.counts[lane.name].update(replays=pool.stats().replays)


async def play_all(lanes: list[Lane], audit: Audit, pace: float, pipe: Connection) -> int:
    """Returns how often it blocked the loop."""
    playing, blocks = asyncio.gather(*(play(lane, audit) for lane in lanes)), 0
    while not (await asyncio.wait([playing], timeout=pace))[0]:
        pipe.send((audit.steps, len(asyncio.all_tasks())))
        if (await asyncio.wait([playing], timeout=pace))[0]:
            break
        time.sleep(STALL)
        blocks += 1
    playing.result()
    return blocks


def main(lanes: list[Lane], steps: int, seconds: float, pace: float, pipe: Connection) -> None:
    warnings.simplefilter("ignore")  # the doubts, which such a run earns
    audit = Audit(steps, seconds)
    blocks = asyncio.run(play_all(lanes, audit, pace, pipe))
    pipe.send({"counts": dict(audit.counts), "blocks": blocks})
    pipe.recv()  # until its sockets have been counted
