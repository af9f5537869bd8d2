"""Players, scorers and an adapter for the quiz env, which Ray's actors can import."""

from pydantic import BaseModel

from rollout import EndEpisode
from rollout_envs.adapters.adapter import Adapter
from rollout_envs.builtin.cue import ANSWERS

APP = "tests.heavy.quiz_env:app"


class Question(BaseModel):
    cue: str
    won: bool
    given: list[str]


class Typed(Adapter):
    observation_model = Question


def weighted_tasks(count):
    return [{"seed": seed, "level": 1, "weight": seed + 2} for seed in range(count)]


async def winning(episode):
    return {"word": ANSWERS[dict(episode.observation)["cue"]]}


async def stalling(episode):
    return {"word": "no"}


async def mixed(episode):
    """By the task's index, it wins at the first, second or third try, never, or gives up."""
    way, tries = episode.task_index % 5, len(episode.steps)
    if (way, tries) == (4, 1):
        raise EndEpisode("it gave up", reward=-0.25)
    return await (winning if way == tries else stalling)(episode)


def weighted(episode):
    return episode.meta["weight"] * dict(episode.observation)["won"]


async def typed(episode):
    """Needs the adapter's types, and fails on one task."""
    if episode.task_index == 7:
        raise KeyError("no answer")
    return episode.meta["weight"] * episode.observation.won


def tries(episode):
    return len(episode.steps)
