"""The history env's rule, so that tests can check any episode without asking a server."""

import hashlib

from tests.support.processes import http_get

APP = "tests.support.history_env:app"


def origin(seed):
    return advance("seed", seed)


def advance(chain, add):
    return hashlib.sha256(f"{chain}/{add}".encode()).hexdigest()[:16]


async def policy(episode):
    return {"add": int(episode.observation["chain"][-1], 16)}


def is_genuine(episode, *, seeded=True):
    """Whether one env instance could have produced the whole episode, rewards included."""
    chain = episode.first.observation["chain"]
    genuine = not seeded or chain == origin(episode.task["seed"])
    for step in episode.steps:
        chain = advance(chain, step.action["add"])
        genuine &= (step.observation["chain"], step.reward) == (chain, int(chain[0], 16))
    return genuine


def seeds(count, **more):
    return [{"seed": seed, **more} for seed in range(count)]


def active(url):
    return int(http_get(f"{url}/active"))


async def collect_all(pool, tasks, policy=policy, **options):
    import rollout  # the venvs of older servers import this module, and lack it

    async with rollout.collect(pool, policy, tasks, **options) as groups:
        return [episode async for group in groups for episode in group.episodes]


def transcripts(episodes):
    return {(each.task["seed"], each.sample): (each.first, each.steps) for each in episodes}
