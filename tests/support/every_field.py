"""Writes tests/fixtures/every_field, whose directories between them hold each stored field.

They stand for what users have stored, so add new ones beside them and leave these as they are.
"""

import math
import os
import sys
from functools import partial
from pathlib import Path

import anyio
from openai import AsyncOpenAI

import rollout
from tests.support.by_hand import HARD, RIGHT, by_hand, serving, socket_app
from tests.support.calls import user
from tests.support.chat_server import chat_server, completion
from tests.support.model_play import calling, in_turn, tool
from tests.support.scripted import observation, scripted


def gives_up(episode):
    if episode.meta["level"] == "hard" and episode.steps:
        raise rollout.EndEpisode("too hard", reward=-2)
    return RIGHT


async def right(episode):
    return RIGHT


async def versioned(episode):
    return rollout.Decision({"word": "sky"}, prompt_ids=[1], completion_ids=[2], logprobs=[-0.5])


def broken(episode):
    raise ValueError("no answer to compare with")


async def write(folder):
    async with by_hand(session="body") as server:
        await rollout.run(
            server.url,
            gives_up,
            transport="http",
            adapter=rollout.Adapter(volatile={"clock"}),
            tasks=[{"level": "easy", "unknown": 1}, {"level": "hard", "unknown": 2}],
            meta=["level"],
            samples=2,
            score="max",
            metrics={"steps": "state.step_count", "broken": broken},
            out=folder / "scores",
        )
    async with serving(socket_app(shared=True)) as url:
        await rollout.run(url, right, episodes=8, concurrency=4, out=folder / "shared")
    tokens = {"choice": {"token_ids": [3], "logprobs": {"content": [{"logprob": -0.5}]}}}
    answer = completion("It is 1.", message={"reasoning": "One."}, prompt_token_ids=[1], **tokens)
    async with chat_server(in_turn(calling(("t", "{")), calling(("t", "{}")), answer)) as server:
        model = rollout.ModelPolicy("m", base_url=server.url, tools=[tool("t")], reprompts=1)
        env = "local:tests.support.fuzz.host:Quiet"
        await rollout.run(env, model, episodes=1, out=folder / "chat")
    options = {"group_size": 2, "out": folder / "training"}
    async with (
        rollout.Pool("builtin:cue", size=4) as pool,
        rollout.Feeder(pool, versioned, [{"seed": 0}, {"seed": 1}], version=3, **options) as feeder,
    ):
        await feeder.take(2)


def flaky(episode):
    if episode.steps and os.environ.get("FAIL"):
        raise OSError("the disk is full")
    if episode.steps and episode.task_index == 1:
        raise rollout.EndEpisode("it gives up", reward=0)
    return RIGHT


async def write_retried(folder):
    async with by_hand(session="body") as server:
        play = partial(rollout.run, server.url, flaky, tasks=[HARD] * 3, out=folder / "retried")
        for episodes, fails, retry in (
            (2, "1", False),
            (2, "", True),
            (3, "1", False),
            (3, "", True),
        ):
            os.environ["FAIL"] = fails
            await play(episodes=episodes, retry_failed=retry)


async def write_files(folder):
    async def policy(episode):
        return {"shell": r"echo 42 > answer.txt; printf '\377' > data; ln -s data link"}

    env = "local:tests.support.writing_envs:Writer"
    await rollout.run(env, policy, episodes=1, out=folder / "files")
    async with (
        rollout.Pool(env, size=1) as pool,
        rollout.collect(pool, policy, [{}], out=folder / "dealt") as groups,
    ):
        async for _ in groups:
            pass


async def write_priced(folder):
    usage = {"prompt_tokens": 10, "completion_tokens": 3}
    usage["prompt_tokens_details"] = {"cached_tokens": 4}
    usage["completion_tokens_details"] = {"reasoning_tokens": 2}
    reply, price = completion('Fine. {"score": 1}', usage=usage), {"input": 1, "output": 2}
    async with chat_server(lambda body: reply) as server:
        await rollout.run(
            policy=rollout.ModelPolicy("m", base_url=server.url, price=price),
            episodes=1,
            score=rollout.Judge("j", base_url=server.url, rubric="Any.", price=price),
            out=folder / "priced",
        )


async def write_harness(folder):
    async def agent(context):
        async with AsyncOpenAI(base_url=context.base_url, api_key=context.api_key) as client:
            ask = partial(client.chat.completions.create, model="m", tools=[tool("t")])
            reply = await ask(messages=(chat := [user("Play.")]))
            await ask(messages=[user("Name the game.")])
            await ask(messages=[*chat, reply.choices[0].message, user("Go on.")])
        await context.step({"guess": 1})
        return "It is 1."

    def answer(body):
        prompt = [1] * len(body["messages"])
        return completion("One.", prompt_token_ids=prompt, choice={"token_ids": [1]})

    async with chat_server(answer) as server:
        price = {"input": 1, "output": 2}
        harness = rollout.Harness(agent, "m", base_url=server.url, token_ids=True, price=price)
        await rollout.run(policy=harness, episodes=1, max_steps=1, out=folder / "harness")


async def write_not_finite(folder):
    async def step(socket, action):
        await socket.send(observation({"best": math.inf, "word": "NaN"}, done=True))

    async with scripted(step) as server:
        await rollout.run(server.url, right, episodes=1, out=folder / "not_finite")


async def write_tree(folder):
    async def climb(episode):
        return {"by": -1 if episode.sample == 2 else 1}

    options = {"tree": rollout.Tree([2]), "group_size": 4, "out": folder / "tree"}
    async with (
        rollout.Pool("local:tests.support.tree_envs:Cliff", size=4) as pool,
        rollout.collect(pool, climb, [{"seed": 0}], **options) as groups,
    ):
        async for _ in groups:
            pass


async def write_game(folder):
    async def step(socket, action):
        moves.append(action)
        seen = {"turn": "xo"[len(moves) % 2]}
        await socket.send(observation(seen, reward=len(moves) - 1, done=len(moves) == 2))

    moves = []
    players = rollout.Players(
        {"x": right, "o": right}, turn=lambda seen: seen.get("turn", "x"), paid_to="mover"
    )
    async with scripted(step) as server:
        await rollout.run(server.url, players, episodes=1, out=folder / "game")


async def fails_at_last(episode):
    if episode.task_index and episode.steps:
        raise OSError("the disk is full")
    return {"by": 1}


async def write_resumable(folder):
    env = "local:tests.support.tree_envs:Cliff"
    await rollout.run(env, fails_at_last, episodes=2, out=folder / "resumable")


if __name__ == "__main__":
    for each in write_tree, write_game, write_resumable:
        anyio.run(each, Path(sys.argv[1]))
    anyio.run(write_files, Path(sys.argv[1]))
    anyio.run(write, Path(sys.argv[1]))
    anyio.run(write_retried, Path(sys.argv[1]))
    anyio.run(write_priced, Path(sys.argv[1]))
    anyio.run(write_harness, Path(sys.argv[1]))
    anyio.run(write_not_finite, Path(sys.argv[1]))
