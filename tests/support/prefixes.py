"""An env and a model whose every reply depends on all that came before, and jobs with a prefix."""

import json
import time
import zlib
from collections import defaultdict
from dataclasses import replace

import rollout
from rollout.episodes.backend import backend_for
from rollout.episodes.episode import Job, up_to
from rollout.episodes.rules import Rules
from rollout.episodes.runner import Player
from rollout.store.rows import to_episode, to_row, without_secrets
from tests.support.scripted import observation, scripted

SCHEMA = {"action": {"type": "object", "properties": {"add": {"type": "integer"}}}}
REFUSAL = {"type": "error", "data": {"code": "VALIDATION_ERROR", "message": "not 0"}}


def adding_env(extra=dict):
    """It adds up numbers. It refuses 0, but that changes it too."""
    totals = defaultdict(int)

    async def answer(socket, action):
        add = action.get("arguments", action)["add"]
        totals[socket] += add or 100
        reply = observation({"total": totals[socket], **extra()})
        await socket.send(reply if add else json.dumps(REFUSAL))

    return scripted(answer)


def clock():
    return {"clock": time.time_ns()}


def fickle(body):
    """A model's text. At the same point it makes the same mistakes, if the request is the same."""
    draw = zlib.crc32(json.dumps(body).encode()) % 6
    return "No idea." if draw == 5 else json.dumps({"add": draw})


def stored_prefix(episode, step, secrets=()):
    row = without_secrets(to_row("run", Job(episode.task), episode), set(secrets))
    return up_to(to_episode(row.model_validate_json(row.model_dump_json())), step)


async def play_job(env, policy, prefix=None, *, ray=None, steps=6, needs=True, **pool):
    job = replace(Job({"seed": 1}), prefix=prefix, needs_prefix=needs and prefix is not None)
    async with (
        backend_for(ray) as backend,
        rollout.Pool(env, size=1, **{"reuse": False} | pool) as opened,
        backend.runners(opened, [Player(policy, Rules(max_steps=steps))]) as [runner],
    ):
        return await runner.play(job)
