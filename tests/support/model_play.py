"""A model policy against the stand-in, and envs for it to play."""

import itertools

import anyio

import rollout
from rollout import Episode, ModelPolicy, RetryPolicy, StepResult
from tests.support.chat_server import chat_server, completion

QUICK = RetryPolicy(attempts=3, backoff=0.001)
PNG = "iVBORw0KGgo" + "A" * 40
SAY = {"action": {"type": "object", "properties": {"message": {"type": "string"}}}}


def in_turn(*replies):
    """The last is repeated."""
    queue = itertools.chain(replies, itertools.repeat(replies[-1]))
    return lambda body: next(queue)


def calling(*calls, **message):
    made = [
        {"id": f"c{n}", "function": {"name": e[0], "arguments": e[1]}} for n, e in enumerate(calls)
    ]
    return completion(None, message={"tool_calls": made, **message})


def tool(name):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}


def fresh():
    return Episode({}, first=StepResult({}))


async def ask_together(url, count, **options):
    episodes = [fresh() for _ in range(count)]
    async with ModelPolicy("m", base_url=url, **options) as policy:
        with anyio.fail_after(60):
            async with anyio.create_task_group() as group:
                for episode in episodes:
                    group.start_soon(policy, episode)
    return episodes


async def play(answer, env="builtin:guess", *, task=None, context=None, playing=(), **options):
    """The episode, and the requests that the model got."""
    async with chat_server(answer, context=context) as server, rollout.Pool(env, size=1) as pool:
        policy = ModelPolicy("m", base_url=server.url, api_key_env=None, retry=QUICK, **options)
        async with rollout.collect(pool, policy, [task or {"seed": 1}], **dict(playing)) as groups:
            [episode] = (await anext(groups)).episodes
    return episode, server.bodies


async def shown(observations, /, answer=lambda body: "{}", *, context=None, **options):
    """As `play`, with no env: the model is shown each of the observations, whatever it does."""
    first, *rest = observations
    episode = Episode({"seed": 1}, first=StepResult(first), meta={"question": "Why?"})
    async with (
        chat_server(answer, context=context) as server,
        ModelPolicy("m", base_url=server.url, api_key_env=None, retry=QUICK, **options) as policy,
    ):
        for observation in [*rest, None]:
            decision = await policy(episode)
            episode.steps.append(
                rollout.Step(decision.action, observation, 1.0, False, {}, decision)
            )
    return episode, server.bodies
